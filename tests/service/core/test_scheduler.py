import asyncio
import threading

import numpy as np
import pytest

from sparse8.errors import TensorError
from sparse8.runtime import Model, SparseLinear
from sparse8_service.core.scheduler import LOOP_SECONDS, MERGED_SECONDS, Scheduler
from sparse8_service.process.executors import CALL_THREADS
from tests.layers import PAIRS, assert_same, random_input, random_state


class Echo:
    """A model with a given cost, that notes the rows of each kernel call and where it ran."""

    def __init__(self, seconds_a_row):
        self.seconds_a_row = seconds_a_row
        self.calls = []
        self.may_finish = threading.Event()
        self.may_finish.set()

    def cost(self, rows):
        return rows * self.seconds_a_row

    def execute(self, x, plan):
        return self.execute_merged([(x, plan)])[0]

    def execute_merged(self, calls):
        on_loop = threading.current_thread() is threading.main_thread()
        self.calls.append(("loop" if on_loop else "thread", [len(x) for x, _ in calls]))
        assert on_loop or self.may_finish.wait(30)
        return [x for x, _ in calls]


@pytest.fixture
def with_scheduler(with_service):
    def tell(story):
        with_service(lambda service: story(Scheduler(service.executors.calls, service.metrics)))

    return tell


def submit(scheduler, model, *row_counts):
    return [scheduler.submit(model, np.zeros(rows), None, rows) for rows in row_counts]


@pytest.mark.parametrize(
    ("row_counts", "place"), [([1], "loop"), ([4, 5], "loop"), ([11], "thread"), ([5, 6], "thread")]
)
def test_one_turns_calls_merge_and_their_joint_cost_says_where(with_scheduler, row_counts, place):
    async def story(scheduler):
        model = Echo(LOOP_SECONDS / 10)
        answers = await asyncio.gather(*submit(scheduler, model, *row_counts))
        assert list(map(len, answers)) == row_counts
        assert model.calls == [(place, row_counts)]

    with_scheduler(story)


def test_models_share_one_turns_allowance_and_the_next_turn_has_its_own(with_scheduler):
    async def story(scheduler):
        first, second = Echo(LOOP_SECONDS * 0.6), Echo(LOOP_SECONDS * 0.6)
        await asyncio.gather(*submit(scheduler, first, 1), *submit(scheduler, second, 1))
        await asyncio.gather(*submit(scheduler, second, 1))
        assert first.calls == [("loop", [1])]
        assert second.calls == [("thread", [1]), ("loop", [1])]

    with_scheduler(story)


def test_a_backlog_merges_in_order_up_to_the_cost_limit(with_scheduler):
    async def story(scheduler):
        model = Echo(MERGED_SECONDS / 10.5)
        model.may_finish.clear()
        answers = []
        for rows in (3, 4, 6, 5, 11, 3):
            answers += submit(scheduler, model, rows)
            await asyncio.sleep(0)
        model.may_finish.set()
        await asyncio.gather(*answers)
        assert [rows for _, rows in model.calls] == [[3], [4, 6], [5], [11], [3]]

    with_scheduler(story)


def test_a_long_call_holds_up_no_short_one_and_no_other_model(with_scheduler):
    async def story(scheduler):
        busy, other = Echo(LOOP_SECONDS / 2), Echo(1)
        busy.may_finish.clear()
        (long,) = submit(scheduler, busy, 1000)
        await asyncio.sleep(0)
        await asyncio.gather(*submit(scheduler, busy, 1), *submit(scheduler, other, 1))
        assert not long.done()
        busy.may_finish.set()
        await long

    with_scheduler(story)


def test_a_middling_call_waits_behind_no_long_ones(with_scheduler):
    async def story(scheduler):
        busy, quick = [Echo(0.6) for _ in range(2 * CALL_THREADS)], Echo(2 * LOOP_SECONDS)
        long = []
        for model in busy:
            model.may_finish.clear()
            long += submit(scheduler, model, 1, 1)
        await asyncio.gather(*submit(scheduler, quick, 1))
        assert quick.calls == [("thread", [1])]
        assert not any(call.done() for call in long)
        for model in busy:
            model.may_finish.set()
        await asyncio.gather(*long)

    with_scheduler(story)


@pytest.mark.parametrize("seconds_a_row", [0, 0.01], ids=["loop", "thread"])
def test_a_cancelled_call_leaves_its_neighbour_an_answer(with_scheduler, seconds_a_row):
    async def story(scheduler):
        cancelled, kept = submit(scheduler, Echo(seconds_a_row), 1, 2)
        cancelled.cancel()
        assert len(await kept) == 2

    with_scheduler(story)


def test_a_fault_reaches_each_merged_call_and_the_backlog_goes_on(with_scheduler):
    class Faulty(Echo):
        def execute_merged(self, calls):
            if len(calls) > 1:
                raise MemoryError
            return super().execute_merged(calls)

    async def story(scheduler):
        answers = submit(scheduler, Faulty(MERGED_SECONDS / 2.5), 1, 1, 2)
        *faults, last = await asyncio.gather(*answers, return_exceptions=True)
        assert list(map(type, faults)) == [MemoryError] * 2
        assert len(last) == 2

    with_scheduler(story)


def test_merged_calls_get_their_solo_answers_and_only_their_own_errors(with_scheduler):
    model = Model([SparseLinear(random_state(16, 32))])
    calls = [
        (random_input(1 + index, 32, seed=index), PAIRS | {"input_zero_point": index})
        for index in range(4)
    ]
    calls += [(random_input(2, 32, dtype="f4"), {"dynamic": mode}) for mode in ("row", "tensor")]
    bad = np.full((1, 32), np.nan, np.float32), {}

    async def story(scheduler):
        answers = [
            scheduler.submit(model, x, model.plan(x.dtype, **parameters), len(x))
            for x, parameters in (bad, *calls)
        ]
        error, *outputs = await asyncio.gather(*answers, return_exceptions=True)
        assert isinstance(error, TensorError)
        for y, (x, parameters) in zip(outputs, calls, strict=True):
            assert_same(y, model(x, **parameters))

    with_scheduler(story)


def test_the_librarys_estimate_parts_short_calls_from_long_ones():
    sparse = SparseLinear(random_state(768, 768, sparsity=0.9))
    dense = SparseLinear(random_state(768, 768, sparsity=0))
    assert 0 < Model([sparse]).cost(1) < LOOP_SECONDS < Model([sparse]).cost(100_000)
    assert Model([sparse]).cost(256) < Model([dense]).cost(256) < Model([dense] * 2).cost(256)
