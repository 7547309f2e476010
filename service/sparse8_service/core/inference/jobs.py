"""One request's work, and the batches in which it runs."""

import asyncio
import math
import threading
from collections.abc import Sequence
from time import monotonic

import numpy as np

from sparse8.errors import Sparse8Error, TensorError, TimeLimitError, option
from sparse8_service.registry.models.interface import CallPlan, PackedModel, Tensors


class InferenceJob:
    """A request's plans. They run in order, each whole or in slices of rows."""

    def __init__(self, model: PackedModel, plans: Sequence[CallPlan], deadline: float) -> None:
        self.model = model
        self.plans = plans
        self.deadline = deadline
        self.queued_at = monotonic()
        #: The outputs of each plan. Cancelling it drops the work that is left.
        self.result: asyncio.Future[list[Tensors]] = asyncio.get_running_loop().create_future()
        #: The model's estimate of the work that is left, once the job is in the queue.
        self.cost = 0.0
        #: Drops the job if it has not started in time.
        self.expiry: asyncio.TimerHandle | None = None
        self.has_started = False
        #: The time that the present plan has run. `max_call_seconds` bounds each plan, because
        #: clients that send many texts at once cannot be told to send fewer.
        self.plan_seconds = 0.0
        self.outputs: list[Tensors] = []
        # Of the plan that is running in slices.
        self._rows_done = 0
        self._gathered: Tensors = {}

    @property
    def is_complete(self) -> bool:
        return len(self.outputs) == len(self.plans)

    @property
    def is_within_a_plan(self) -> bool:
        return self._rows_done > 0

    def plan_cost_left(self) -> float:
        plan = self.plans[len(self.outputs)]
        return self.model.cost([plan]) * (1 - self._rows_done / plan.rows)

    def next_part(self, max_cost: float) -> tuple[CallPlan, float]:
        """The next plan, or a slice of it if it costs more than this and can be cut; its cost."""
        plan = self.plans[len(self.outputs)]
        cost = self.model.cost([plan])
        rows = self.model.slice_rows(plan, max_cost / cost if cost > max_cost else 1)
        if rows >= plan.rows and not self._rows_done:
            return plan, cost
        part = self.model.slice(plan, self._rows_done, self._rows_done + rows)
        return part, cost * part.rows / plan.rows

    def store(self, part: CallPlan, outcome: Tensors | Exception) -> None:
        """Keep what a part gave, or raise its error."""
        plan, start = self.plans[len(self.outputs)], self._rows_done
        if isinstance(outcome, TensorError) and part is not plan:
            raise TensorError(f"counting from row {start}, {outcome.template}")
        if isinstance(outcome, Exception):
            raise outcome
        if part is plan:
            return self.outputs.append(outcome)
        self._rows_done += part.rows
        for name, y in outcome.items():
            if not start:
                self._gathered[name] = np.empty((plan.rows, *y.shape[1:]), y.dtype)
            self._gathered[name][start : self._rows_done] = y
        if self._rows_done == plan.rows:
            gathered, self._gathered, self._rows_done = self._gathered, {}, 0
            self.outputs.append(
                {name: y.reshape(plan.batch_shape + y.shape[1:]) for name, y in gathered.items()}
            )

    def fail(self, error: Exception) -> None:
        if not self.result.done():
            self.result.set_exception(error)

    def too_slow(self, needed_seconds: float | None = None) -> TimeLimitError:
        limit, advice = self.model.max_call_seconds, "send smaller inputs"
        if needed_seconds:
            fitting = max(1, int(self.plans[len(self.outputs)].rows * limit / needed_seconds))
            advice = f"send at most about {fitting} such rows at a time"
        return TimeLimitError(
            f"the call needs more than the {limit:g} s that {option('max_call_seconds')} allows; "
            + advice
        )


class RequestBatch:
    """The next parts of one or more jobs, which one call of their model runs."""

    def __init__(self, model: PackedModel, cancelled: threading.Event | None = None) -> None:
        self.model = model
        self.cancelled = cancelled
        self.jobs: list[InferenceJob] = []
        self.parts: list[CallPlan] = []
        self.costs: list[float] = []
        self.max_seconds = math.inf
        self.started_at = monotonic()
        self.seconds = 0.0
        self.errors: dict[InferenceJob, Exception] = {}

    def add(self, job: InferenceJob, part: CallPlan, cost: float = 0.0) -> None:
        self.jobs.append(job)
        self.parts.append(part)
        self.costs.append(cost)
        self.max_seconds = min(self.max_seconds, self.model.max_call_seconds - job.plan_seconds)

    def run(self) -> None:
        """On any thread. It leaves the outputs in the jobs, and their errors in `errors`."""
        outcomes: Sequence[Tensors | Exception]
        try:
            outcomes = self.model.run(self.parts, self.max_seconds, self.cancelled)
        except Exception as error:
            outcomes = [error] * len(self.parts)
        for job, part, outcome in zip(self.jobs, self.parts, outcomes, strict=True):
            try:
                job.store(part, outcome)
            except TimeLimitError:
                self.errors[job] = job.too_slow()
            except Exception as error:
                self.errors[job] = error.with_traceback(None) if _is_refusal(error) else error
        self.seconds = monotonic() - self.started_at

    def answer(self) -> None:
        """On the event loop, after `run`."""
        for job in self.jobs:
            job.has_started = True
            job.plan_seconds = job.plan_seconds + self.seconds if job.is_within_a_plan else 0.0
            if job in self.errors:
                job.fail(self.errors[job])
            elif job.is_complete and not job.result.done():
                job.result.set_result(job.outputs)


def _is_refusal(error: Exception) -> bool:
    """Nothing logs a refusal's traceback, whose frames would keep the tensors alive."""
    return isinstance(error, Sparse8Error)
