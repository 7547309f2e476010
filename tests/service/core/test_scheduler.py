"""The queue, with models whose cost and whose moment of finishing the tests choose."""

import asyncio
import threading
import time

import numpy as np
import pytest

from sparse8.errors import TensorError, TimeLimitError
from sparse8.runtime import Model, SparseLinear
from sparse8_service.core.inference.latency_estimator import Slowdown
from sparse8_service.core.inference.scheduler import BATCH_SECONDS, LOOP_SECONDS, Scheduler
from sparse8_service.errors import OverloadedError
from sparse8_service.process.executors import LONG_CALLS, Executors
from sparse8_service.registry.models.interface import CallPlan
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.service.core.operations import infer, upload


class Echo:
    """It notes the rows of each call, and where it ran."""

    has_exact_cost = True
    max_call_seconds = 30

    def __init__(self, seconds_a_row, slices=False, held=False):
        self.seconds_a_row, self.slices = seconds_a_row, slices
        self.calls, self.cancelled = [], None
        self.may_finish = threading.Event()
        if not held:
            self.may_finish.set()

    def cost(self, plans):
        return sum(plan.rows for plan in plans) * self.seconds_a_row

    def slice_rows(self, plan, share):
        return max(1, int(plan.rows * share)) if self.slices else plan.rows

    def slice(self, plan, start, stop):
        return plan_of(plan.inputs["x"][start:stop])

    def run(self, plans, seconds, cancelled):
        on_loop = threading.current_thread() is threading.main_thread()
        self.calls.append(("loop" if on_loop else "thread", [plan.rows for plan in plans]))
        self.cancelled = cancelled
        assert on_loop or self.may_finish.wait(30)
        return [plan.inputs for plan in plans]


def plan_of(x):
    return CallPlan({"x": x}, None, x.shape, len(x), merge_key=True)


@pytest.fixture
def with_scheduler(monkeypatch):
    """Estimates are taken as they are, so that the machine's load decides nothing."""
    monkeypatch.setattr(Slowdown, "observe", lambda *_: None)

    async def tell(story, limit):
        executors = Executors(1)
        async with asyncio.timeout(60):
            await story(Scheduler(executors.calls, limit, lambda batch: None))
        executors.close()

    return lambda story, limit=100: asyncio.run(tell(story, limit))


def submit(scheduler, model, *row_counts, **options):
    return [scheduler.submit(model, [plan_of(np.arange(n))], **options) for n in row_counts]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    ("row_counts", "place"), [([1], "loop"), ([4, 5], "loop"), ([11], "thread"), ([5, 6], "thread")]
)
def test_calls_that_arrive_together_merge_and_their_cost_says_where(
    with_scheduler, row_counts, place
):
    async def story(scheduler):
        model = Echo(LOOP_SECONDS / 10)
        answers = await asyncio.gather(*submit(scheduler, model, *row_counts))
        assert [len(outputs["x"]) for (outputs,) in answers] == row_counts
        assert model.calls == [(place, row_counts)]

    with_scheduler(story)


def test_models_share_the_loops_allowance_and_its_next_pass_has_its_own(with_scheduler):
    async def story(scheduler):
        first, second = Echo(LOOP_SECONDS * 0.6), Echo(LOOP_SECONDS * 0.6)
        await asyncio.gather(*submit(scheduler, first, 1), *submit(scheduler, second, 1))
        await asyncio.gather(*submit(scheduler, second, 1))
        assert first.calls == [("loop", [1])]
        assert second.calls == [("thread", [1]), ("loop", [1])]

    with_scheduler(story)


def test_a_backlog_merges_in_order_up_to_a_batchs_time(with_scheduler):
    async def story(scheduler):
        model, answers = Echo(BATCH_SECONDS / 10.5, held=True), []
        for rows in (3, 4, 4, 3, 4, 3, 1):
            answers += submit(scheduler, model, rows)
            await asyncio.sleep(0)
        model.may_finish.set()
        await asyncio.gather(*answers)
        assert [rows for _, rows in model.calls] == [[3], [4, 4], [3, 4, 3], [1]]

    with_scheduler(story)


def test_a_large_request_runs_in_slices_with_short_ones_between_them(with_scheduler):
    async def story(scheduler):
        model = Echo(BATCH_SECONDS / 10.5, slices=True)
        large, short = submit(scheduler, model, 35, 1)
        assert_same((await large)[0]["x"], np.arange(35))
        assert short.done()
        assert sorted(rows for _, rows in model.calls[:2]) == [[1], [10]]
        assert [rows for _, rows in model.calls[2:]] == [[10], [10], [5]]

    with_scheduler(story)


def test_a_request_of_several_plans_gets_each_ones_outputs(with_scheduler):
    async def story(scheduler):
        arrays = [np.arange(rows) for rows in (25, 2, 12)]
        model = Echo(BATCH_SECONDS / 10.5, slices=True)
        answers = await scheduler.submit(model, list(map(plan_of, arrays)))
        assert [each["x"].tolist() for each in answers] == [x.tolist() for x in arrays]

    with_scheduler(story)


@pytest.mark.parametrize("estimate", [0.6, 2 * LOOP_SECONDS], ids=["long", "underestimated"])
def test_a_short_call_waits_for_no_long_ones(with_scheduler, estimate):
    async def story(scheduler):
        count = 2 * LONG_CALLS if estimate > BATCH_SECONDS else 1
        busy, quick = [Echo(estimate, held=True) for _ in range(count)], Echo(2 * LOOP_SECONDS)
        long = [call for model in busy for call in submit(scheduler, model, 1, 1)]
        await asyncio.gather(*submit(scheduler, quick, 1))
        assert quick.calls == [("thread", [1])]
        assert not any(call.done() for call in long)
        for model in busy:
            model.may_finish.set()
        await asyncio.gather(*long)

    with_scheduler(story)


def test_admission_is_by_estimated_wait_and_spares_small_requests(with_scheduler):
    async def story(scheduler):
        model = Echo(0.004, held=True)
        calls = submit(scheduler, model, *[1000] * 600)  # of 4 s each
        refusals = await asyncio.gather(*calls[3:], return_exceptions=True)
        assert {(error.code, error.retry_after) for error in refusals} == {("overloaded", 12)}
        assert "max_queue_seconds" in str(refusals[0])
        calls[3:] = submit(scheduler, model, 1)
        await asyncio.sleep(0)
        model.may_finish.set()
        await asyncio.gather(*calls)
        assert scheduler.backlog_seconds() == 0

    with_scheduler(story, limit=10)


def test_no_call_waits_past_the_limit_when_the_estimate_is_wrong(with_scheduler):
    async def story(scheduler):
        model = Echo(0.02, held=True)
        running, waiting = submit(scheduler, model, 1, 1)
        with pytest.raises(OverloadedError, match=r"waited .*max_queue_seconds"):
            await waiting
        model.may_finish.set()
        await running
        assert len(model.calls) == 1

    with_scheduler(story, limit=0.1)


def test_what_cannot_end_by_its_deadline_is_refused_unless_the_server_is_idle(with_scheduler):
    async def story(scheduler):
        model, now = Echo(5, held=True), time.monotonic()
        (tried,) = submit(scheduler, model, 1, deadline=now + 1)
        (late,) = submit(scheduler, model, 1, deadline=now + 9)
        (in_time,) = submit(scheduler, model, 1, deadline=now + 30)
        with pytest.raises(OverloadedError, match="deadline"):
            await late
        model.may_finish.set()
        await asyncio.gather(tried, in_time)
        assert len(model.calls) == 2

    with_scheduler(story)


def test_a_call_stops_when_its_client_leaves(with_scheduler):
    async def story(scheduler):
        model = Echo(BATCH_SECONDS, slices=True, held=True)
        (call,) = submit(scheduler, model, 50)
        await until(lambda: model.cancelled)
        call.cancel()
        await until(model.cancelled.is_set)
        model.may_finish.set()
        await asyncio.gather(*submit(scheduler, model, 60))
        assert len(model.calls) == 1 + 60

    with_scheduler(story)


def test_a_request_that_cannot_end_within_the_limit_stops_after_its_trial(
    with_scheduler, monkeypatch
):
    monkeypatch.setattr("sparse8_service.core.inference.scheduler._TRIAL_SECONDS", 0)

    async def story(scheduler):
        model = Echo(0.4, slices=True)
        with pytest.raises(TimeLimitError, match=r"max_call_seconds.* about 7\d such rows"):
            await submit(scheduler, model, 1000)[0]
        assert len(model.calls) == 1

    with_scheduler(story)


def test_the_time_limit_is_for_each_plan_of_a_request(with_scheduler):
    limits = []

    class Timed(Echo):
        def run(self, plans, seconds, cancelled):
            limits.append(seconds)
            return super().run(plans, seconds, cancelled)

    async def story(scheduler):
        await scheduler.submit(Timed(10, slices=True), [plan_of(np.arange(2)) for _ in range(3)])
        assert [seconds == 30 for seconds in limits] == [True, False] * 3

    with_scheduler(story)


@pytest.mark.parametrize("earlier", [0, 1, 20])
def test_one_pause_does_not_move_the_estimate_but_a_lasting_change_does(earlier):
    slowdown = Slowdown(1.0)
    for _ in range(earlier):
        slowdown.observe(0.001, 0.001)
    slowdown.observe(0.3, 0.001)
    assert slowdown.factor == 1
    for _ in range(4):
        slowdown.observe(3, 1)
    assert slowdown.factor == 3


@pytest.mark.parametrize("seconds_a_row", [0, 0.003], ids=["loop", "thread"])
def test_a_cancelled_call_leaves_its_neighbour_an_answer(with_scheduler, seconds_a_row):
    async def story(scheduler):
        cancelled, kept = submit(scheduler, Echo(seconds_a_row), 1, 2)
        cancelled.cancel()
        assert len((await kept)[0]["x"]) == 2

    with_scheduler(story)


def test_a_fault_reaches_each_merged_call_and_the_backlog_goes_on(with_scheduler):
    class Faulty(Echo):
        def run(self, plans, *limits):
            if len(plans) > 1:
                raise MemoryError
            return super().run(plans, *limits)

    async def story(scheduler):
        answers = submit(scheduler, Faulty(BATCH_SECONDS / 2.4), 1, 1, 2)
        *faults, (last,) = await asyncio.gather(*answers, return_exceptions=True)
        assert list(map(type, faults)) == [MemoryError] * 2
        assert len(last["x"]) == 2

    with_scheduler(story)


def test_merged_calls_get_their_solo_answers_and_only_their_own_errors(with_service):
    state = random_state(16, 32)
    calls = [
        (random_input(1 + index, 32, seed=index), PAIRS | {"input_zero_point": index})
        for index in range(4)
    ]
    calls += [(random_input(2, 32, dtype="f4"), {"dynamic": mode}) for mode in ("row", "tensor")]
    bad = np.full((1, 32), np.nan, np.float32), {}

    async def story(service):
        await upload(service, "m", state)
        asked = [infer(service, {"input": x}, parameters) for x, parameters in (bad, *calls)]
        error, *answers = await asyncio.gather(*asked, return_exceptions=True)
        assert isinstance(error, TensorError)
        for answer, (x, parameters) in zip(answers, calls, strict=True):
            assert_same(answer.outputs["output"], SparseLinear(state)(x, **parameters))
        assert (await service.statistics("m", 1)).model_stats[0].execution_count == 1

    with_service(story)


def test_the_librarys_estimate_parts_short_calls_from_long_ones():
    sparse = SparseLinear(random_state(768, 768, sparsity=0.9))
    dense = SparseLinear(random_state(768, 768, sparsity=0))
    assert 0 < Model([sparse]).cost(1) < LOOP_SECONDS < Model([sparse]).cost(100_000)
    assert Model([sparse]).cost(256) < Model([dense]).cost(256) < Model([dense] * 2).cost(256)
