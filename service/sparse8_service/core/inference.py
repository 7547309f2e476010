"""One inference: check it against its model, count its memory, and run it."""

import math
from collections.abc import Awaitable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sparse8.errors import LimitError, ParameterError, TensorError, shown
from sparse8.runtime import Model, Network, NetworkPlan, Plan
from sparse8.spec import Array
from sparse8_service.core import classification
from sparse8_service.core.budget import SMALL_BYTES, Claim
from sparse8_service.core.lanes import Departure
from sparse8_service.core.results import Answer
from sparse8_service.core.scheduler import Scheduler
from sparse8_service.core.signature import DATATYPE_OF, DTYPES, INPUT, OUTPUT
from sparse8_service.core.slices import SLICE_BYTES, rows_a_slice
from sparse8_service.errors import RequestError
from sparse8_service.process.executors import Executor
from sparse8_service.process.settings import MiB, Settings
from sparse8_service.registry.residency import Residency, Resident

#: The datatypes that a chain takes, and the seconds that one value's cast to float32 takes.
_CAST_SECONDS = {"UINT8": 0.0, "INT8": 0.0, "FP16": 4e-9, "FP32": 0.0, "FP64": 2e-9}
_CHAIN_DTYPES = {DTYPES[datatype]: seconds for datatype, seconds in _CAST_SECONDS.items()}
# A network's checks read every value, so larger inputs are checked in a thread.
_LOOP_BYTES = MiB


@dataclass(slots=True)
class Question:
    """What a request asks of a model."""

    inputs: Mapping[str, Array]
    parameters: Mapping[str, Any]
    #: The names of the outputs to give; none means all.
    outputs: Collection[str] = ()
    #: How many times their own size the outputs take once encoded.
    growth: int = 1
    departure: Departure | None = None


class Inferences:
    def __init__(
        self, settings: Settings, scheduler: Scheduler, codecs: Executor, residency: Residency
    ) -> None:
        self._max_output_bytes = int(settings.max_output_bytes)
        self._max_call_seconds = settings.max_call_seconds
        self._scheduler = scheduler
        self._codecs = codecs
        self._residency = residency

    async def run(self, resident: Resident, question: Question, claim: Claim) -> Answer:
        """What the call takes is added to `claim`."""
        model = resident.model
        resident.calls += 1
        try:
            if isinstance(model, Network):
                outputs = await self._call_network(resident, model, question, claim)
                return Answer(resident.name, resident.version, outputs, {})
            x = _chain_input(model, question)
            plan = model.plan(x.dtype, **question.parameters)
            y = await self._submit_chain(resident, model, x, plan, question, claim)
            pairs = {OUTPUT: plan.output_qparams} if plan.output_qparams else {}
            return Answer(resident.name, resident.version, {OUTPUT: y}, pairs)
        finally:
            self._residency.end_call(resident)

    def _submit_chain(
        self,
        resident: Resident,
        model: Model,
        x: Array,
        plan: Plan,
        question: Question,
        claim: Claim,
    ) -> Awaitable[Array]:
        rows = x.size // model.in_features
        sent = rows * model.out_features * plan.output_dtype.itemsize * question.growth
        largest = max(sent, rows * resident.hidden_features * 4)
        if largest > self._max_output_bytes:
            raise self._too_large(f"the output for {rows} rows takes {largest} bytes", "rows")
        cast_seconds = _CHAIN_DTYPES[x.dtype] * x.size
        bytes_a_row = resident.bytes_a_row + (4 * model.in_features if cast_seconds else 0)
        working, step = rows * bytes_a_row, 0
        if working > SLICE_BYTES and (step := rows_a_slice(model, plan, bytes_a_row)):
            working = SLICE_BYTES
        _take(resident, claim, sent + working)
        return self._scheduler.submit(model, x, plan, rows, cast_seconds, question.departure, step)

    async def classify(self, answer: Answer, counts: Mapping[str, int], claim: Claim) -> None:
        """Replace each of these outputs with its highest values, as BYTES."""
        size = classification.bytes_needed(answer.outputs, counts)
        if size > self._max_output_bytes:
            raise self._too_large(f"the classes take {size} bytes", "rows")
        claim.take(size)
        if size + answer.nbytes <= _LOOP_BYTES // 8:
            answer.outputs = classification.classified(answer.outputs, counts)
        else:
            answer.outputs = await self._codecs.submit(
                classification.classified, answer.outputs, counts
            )

    async def _call_network(
        self, resident: Resident, network: Network, question: Question, claim: Claim
    ) -> dict[str, Array]:
        if sum(x.nbytes for x in question.inputs.values()) <= _LOOP_BYTES:
            plan = _network_plan(network, question)
        else:
            plan = await self._codecs.submit(_network_plan, network, question)
        given = {id(x) for x in question.inputs.values()}
        cast = sum(x.nbytes for x in plan.inputs.values() if id(x) not in given)
        foreseen = self._allowed(_foreseen_bytes(network, plan) * question.growth)
        _take(resident, claim, cast + foreseen)
        seconds = self._max_call_seconds
        outputs = await self._scheduler.submit_network(network, plan, seconds, question.departure)
        found = self._allowed(sum(y.nbytes for y in outputs.values()) * question.growth)
        if found > foreseen:
            claim.take(found - foreseen)
        return outputs

    def _allowed(self, output_bytes: int) -> int:
        if output_bytes > self._max_output_bytes:
            raise self._too_large(f"the outputs take {output_bytes} bytes", "inputs")
        return output_bytes

    def _too_large(self, found: str, what: str) -> LimitError:
        return LimitError(
            f"{found}; max_output_bytes allows at most {self._max_output_bytes}, "
            f"so send fewer {what} at a time"
        )


def _take(resident: Resident, claim: Claim, size: int) -> None:
    """Add the call's room to a claim that holds the request, in place of the guess at it."""
    if claim.held > SMALL_BYTES:
        resident.appetite = size / claim.held
    claim.take(size)
    if claim.promised:
        claim.give_up_promise(claim.promised)


def _chain_input(model: Model, question: Question) -> Array:
    inputs = question.inputs
    if len(inputs) != 1:
        raise TensorError(f"the inputs are {shown(list(inputs))}; the model takes [{INPUT!r}]")
    x = inputs.get(INPUT)
    if x is None:
        raise TensorError(f"inputs[0].name is {shown(*inputs)}; it must be {INPUT!r}")
    if x.dtype not in _CHAIN_DTYPES:
        raise TensorError(
            f"inputs[0].datatype is {shown(DATATYPE_OF.get(x.dtype, x.dtype.name))}; "
            f"it must be one of {', '.join(_CAST_SECONDS)}"
        )
    if not x.ndim or x.shape[-1] != model.in_features:
        raise TensorError(
            f"inputs[0].shape is {list(x.shape)}; "
            f"its last size must be {model.in_features}, the model's in_features"
        )
    if question.outputs:
        _check_outputs(question.outputs, [OUTPUT])
    return x


def _check_outputs(wanted: Collection[str], known: list[str]) -> None:
    for name in wanted:
        if name not in known:
            raise RequestError(
                f"the output {shown(name)} is unknown; the model has {', '.join(map(shown, known))}"
            )


def _network_plan(network: Network, question: Question) -> NetworkPlan:
    inputs = question.inputs
    if len(network.inputs) == 1 and inputs.keys() == {INPUT}:
        inputs = {network.inputs[0].name: inputs[INPUT]}
    for name, value in question.parameters.items():
        if name != "dynamic" and value is not None:
            raise ParameterError(
                f"{name} is {shown(value)}, which has no effect: a network takes only dynamic"
            )
    _check_outputs(question.outputs, [spec.name for spec in network.outputs])
    return network.plan(inputs, list(question.outputs) or None, question.parameters.get("dynamic"))


def _foreseen_bytes(network: Network, plan: NetworkPlan) -> int:
    """The outputs' size by their declared shapes. A size that no input gives counts as 1."""
    sizes = {
        name: size
        for spec in network.inputs
        for name, size in zip(spec.dimensions, plan.inputs[spec.name].shape, strict=False)
        if name
    }
    total = 0
    for spec in network.outputs:
        if spec.name in plan.outputs:
            axes = zip(spec.shape or (), spec.dimensions, strict=False)
            shape = [sizes.get(name or "", 1) if size is None else size for size, name in axes]
            total += math.prod(shape) * spec.dtype.itemsize
    return total
