"""One inference: check it against its model, count its memory, and have it scheduled."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from sparse8.errors import LimitError, option
from sparse8.spec import Array
from sparse8_service.core.inference import classification
from sparse8_service.core.inference.scheduler import Scheduler
from sparse8_service.core.memory_budget import SMALL_BYTES, Claim
from sparse8_service.core.request_context import RequestContext
from sparse8_service.core.results import Answer
from sparse8_service.errors import NotAdmittedError
from sparse8_service.process.executors import Executor
from sparse8_service.process.settings import MiB, Settings
from sparse8_service.registry.models.interface import CallPlan, PackedModel
from sparse8_service.registry.residency import Residency, Resident

_LOOP_CLASSIFICATION_BYTES = MiB // 8
#: So many requests may be on their way to the queue, and not yet in its backlog.
_BEING_DECODED = 3


@dataclass(slots=True)
class Question:
    """What a request asks of a model."""

    inputs: Mapping[str, Array]
    parameters: Mapping[str, Any]
    #: The names of the outputs to give; none means all.
    outputs: Collection[str] = ()
    #: How many times their own size the outputs take once encoded.
    growth: int = 1


@dataclass(slots=True)
class _Refusal:
    """The scheduler's last, for one model."""

    request_bytes: int
    #: What such a request takes, and when it could start, behind those let through since.
    seconds: float
    starts_at: float


class Runner:
    def __init__(
        self, settings: Settings, scheduler: Scheduler, codecs: Executor, residency: Residency
    ) -> None:
        self._max_output_bytes = int(settings.max_output_bytes)
        self._scheduler = scheduler
        self._codecs = codecs
        self._residency = residency
        self._refusals: WeakKeyDictionary[PackedModel, _Refusal] = WeakKeyDictionary()

    def refuse_early(self, model: PackedModel, context: RequestContext) -> None:
        """Decode nothing that is like a request for which the queue just had no room or time.

        Under a flood, decoding only to refuse would take the time that admitted requests need.
        """
        if not (self._refusals and (last := self._refusals.get(model))):
            return
        now, scale = monotonic(), context.request_bytes / (last.request_bytes or 1)
        if last.starts_at <= now:
            del self._refusals[model]
        elif 1 / 2 <= scale <= 2:
            # Clients may have left, or the estimate be too high.
            longest = self._scheduler.backlog_seconds() + _BEING_DECODED * last.seconds
            wait = min(last.starts_at - now, longest)
            needed = wait + scale * last.seconds
            if refusal := self._scheduler.refusal(wait, needed, context.deadline):
                raise refusal
            last.starts_at = now + needed

    async def infer(
        self, resident: Resident, question: Question, context: RequestContext
    ) -> Answer:
        return (await self.infer_all(resident, [question], context))[0]

    async def infer_all(
        self, resident: Resident, questions: Sequence[Question], context: RequestContext
    ) -> list[Answer]:
        """They are admitted or refused together. What they take is added to the context's claim."""
        if not questions:
            return []
        model, claim = resident.model, context.claim
        resident.calls += 1
        try:
            size = sum([x.nbytes for each in questions for x in each.inputs.values()])
            if size <= model.quick_plan_bytes:
                plans = _plans(model, questions)
            else:
                plans = await self._codecs.submit(_plans, model, questions)
            foreseen = self._claim_room(resident, plans, questions[0].growth, claim)

            result = self._scheduler.submit(model, plans, context.deadline)
            # Watching the client takes longer than a small call on a chain.
            is_small = model.has_exact_cost and size + foreseen <= SMALL_BYTES
            outputs = await (result if is_small else context.unless_abandoned(result))
        except NotAdmittedError as error:
            seconds, starts_at = error.needed - error.wait, monotonic() + error.wait
            self._refusals[model] = _Refusal(context.request_bytes, seconds, starts_at)
            raise
        finally:
            self._residency.end_call(resident)
        answers = [
            Answer(resident.name, resident.version, tensors, plan.output_qparams)
            for tensors, plan in zip(outputs, plans, strict=True)
        ]
        found = sum([answer.nbytes for answer in answers]) * questions[0].growth
        if found > foreseen:
            self._check_output_bytes(found, "the outputs take")
            claim.take(found - foreseen)
        return answers

    async def classify(self, answer: Answer, counts: Mapping[str, int], claim: Claim) -> None:
        """Replace each of these outputs with its highest values, as BYTES."""
        size = classification.bytes_needed(answer.outputs, counts)
        self._check_output_bytes(size, "the classes take")
        claim.take(size)
        if size + answer.nbytes <= _LOOP_CLASSIFICATION_BYTES:
            answer.outputs = classification.classified(answer.outputs, counts)
        else:
            answer.outputs = await self._codecs.submit(
                classification.classified, answer.outputs, counts
            )

    def _claim_room(
        self, resident: Resident, plans: list[CallPlan], growth: int, claim: Claim
    ) -> int:
        """Replace the guess in the claim with what the plans need. Returns the outputs' share."""
        output_bytes = working_bytes = hidden_bytes = 0
        for plan in plans:
            output_bytes += plan.output_bytes * growth
            working_bytes += plan.working_bytes
            hidden_bytes = max(hidden_bytes, plan.hidden_bytes)
        self._check_output_bytes(max(output_bytes, hidden_bytes), "the outputs take")
        if claim.held > SMALL_BYTES:
            resident.room_per_request_byte = (output_bytes + working_bytes) / claim.held
        claim.take(output_bytes + working_bytes)
        if claim.promised:
            claim.give_up_promise(claim.promised)
        return output_bytes

    def _check_output_bytes(self, size: int, subject: str) -> None:
        if size > self._max_output_bytes:
            raise LimitError(
                f"{subject} {size} bytes; {option('max_output_bytes')} allows at most "
                f"{self._max_output_bytes}, so send fewer rows at a time"
            )


def _plans(model: PackedModel, questions: Sequence[Question]) -> list[CallPlan]:
    return [model.plan(each.inputs, each.parameters, each.outputs) for each in questions]
