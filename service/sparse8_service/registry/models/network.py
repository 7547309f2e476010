"""A network, as the service runs it."""

import math
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from sparse8.errors import LimitError, ParameterError, TensorError, TimeLimitError, option, shown
from sparse8.runtime import Network, NetworkPlan, build
from sparse8.spec import Array
from sparse8_service.process.settings import MiB, Settings
from sparse8_service.registry.models.interface import CallPlan, PackedModel, Tensors
from sparse8_service.registry.signature import INPUT
from sparse8_service.registry.summaries import LayerSummary

if TYPE_CHECKING:
    from sparse8.spec.network import NetworkState

_FIXED_SLICE_COST = 0.025
#: The share of the limit that known tensors may take. The rest is for those inside an operator.
_USABLE_MEMORY = 0.7


class PackedNetwork(PackedModel):
    network: Network
    quick_plan_bytes = MiB  # the checks read every value

    def __init__(self, state: "NetworkState", settings: Settings) -> None:
        super().__init__(state)
        self._max_call_bytes = int(settings.max_call_bytes)
        self.max_call_seconds = settings.max_call_seconds
        self.network = network = cast(Network, build(state, self._max_call_bytes))
        self.nbytes = network.nbytes
        self.layers = [
            LayerSummary.of(layer, network.layers[name].nbytes, name)
            for name, layer in state.layers.items()
        ]
        #: Then every input is [batch, sequence], and neither a sample's neighbours nor zeros after
        #: its end change a bit. Otherwise ONNX Runtime may sum in another order in another batch.
        self._is_batch_invariant = state.metadata.padding_mask is not None
        self.details |= {"dynamic": network.dynamic, "left_out": dict(network.left_out)}

    def plan(
        self, inputs: Mapping[str, Array], parameters: Mapping[str, Any], outputs: Collection[str]
    ) -> CallPlan:
        network = self.network
        if len(network.inputs) == 1 and inputs.keys() == {INPUT}:
            inputs = {network.inputs[0].name: inputs[INPUT]}
        for name, value in parameters.items():
            if name != "dynamic" and value is not None:
                raise ParameterError(
                    f"{option(name)} is {shown(value)}, which has no effect: "
                    f"a network takes only {option('dynamic')}"
                )
        self._check_outputs(outputs)
        checked = network.plan(inputs, list(outputs) or None, parameters.get("dynamic"))
        if not checked.independent:
            self._check_memory(checked)
        given = {id(x) for x in inputs.values()}
        cast_bytes = sum(x.nbytes for x in checked.inputs.values() if id(x) not in given)
        return self._plan(checked, cast_bytes)

    def _check_memory(self, checked: NetworkPlan) -> None:
        needed = self.network.peak_bytes(checked)
        if needed > self._max_call_bytes:
            rows = len(next(iter(checked.inputs.values())))
            fitting = int(rows * _USABLE_MEMORY * self._max_call_bytes / needed)
            advice = f"at most {fitting} such rows at a time" if fitting else "smaller rows"
            raise LimitError(
                f"these {rows} rows need at least {needed} bytes, and this network cannot run "
                f"them in slices; {option('max_call_bytes')} allows {self._max_call_bytes}, "
                f"so send {advice}"
            )

    def _plan(self, checked: NetworkPlan, working_bytes: int = 0) -> CallPlan:
        rows = len(next(iter(checked.inputs.values()))) if checked.independent else 0
        may_merge = rows and self._is_batch_invariant
        return CallPlan(
            checked.inputs,
            checked,
            batch_shape=(rows,) if rows else (),
            rows=rows or 1,
            merge_key=(checked.outputs, checked.dynamic) if may_merge else None,
            output_bytes=self._output_bytes(checked),
            working_bytes=working_bytes,
        )

    def cost(self, plans: Sequence[CallPlan]) -> float:
        return sum([float(plan.checked.cost) for plan in plans])

    def slice_rows(self, plan: CallPlan, share: float) -> int:
        if not self._is_batch_invariant:  # the same request must get the same slices every time
            share = min(1, _FIXED_SLICE_COST / plan.checked.cost)
        if needed := self.network.peak_bytes(plan.checked):
            share = min(share, _USABLE_MEMORY * self._max_call_bytes / needed)
        return max(1, int(plan.rows * share))

    def slice(self, plan: CallPlan, start: int, stop: int) -> CallPlan:
        inputs = {name: x[start:stop] for name, x in plan.inputs.items()}
        return self._plan(self._replanned(plan, inputs))

    def run(
        self, plans: Sequence[CallPlan], seconds: float, cancelled: threading.Event | None
    ) -> Sequence[Tensors | Exception]:
        if len(plans) > 1:
            # If one of them is at fault, the others must not share its error.
            with suppress(TensorError, LimitError):
                return self._run_merged(plans, seconds, cancelled)
        return [self._run_alone(plan, seconds, cancelled) for plan in plans]

    def _run_alone(
        self, plan: CallPlan, seconds: float, cancelled: threading.Event | None
    ) -> Tensors | Exception:
        try:
            return self.network.execute(plan.checked, seconds, cancelled)
        except (TensorError, TimeLimitError) as error:
            return error
        except LimitError as error:
            return LimitError(f"{error}, which {option('max_call_bytes')} sets")

    def _run_merged(
        self, plans: Sequence[CallPlan], seconds: float, cancelled: threading.Event | None
    ) -> list[Tensors]:
        names = plans[0].inputs
        inputs = {name: _stacked([plan.inputs[name] for plan in plans]) for name in names}
        outputs = self.network.execute(self._replanned(plans[0], inputs), seconds, cancelled)
        bounds = pairwise(accumulate((plan.rows for plan in plans), initial=0))
        return [
            self._unpadded(plan, {name: y[start:stop] for name, y in outputs.items()})
            for plan, (start, stop) in zip(plans, bounds, strict=True)
        ]

    def _unpadded(self, plan: CallPlan, outputs: Tensors) -> Tensors:
        first = self.network.inputs[0]
        length = plan.inputs[first.name].shape[1]
        for spec in self.network.outputs:
            if spec.name in outputs and spec.dimensions[1:2] == (first.dimension(1),):
                outputs[spec.name] = outputs[spec.name][:, :length].copy()
        return outputs

    def _replanned(self, plan: CallPlan, inputs: Tensors) -> NetworkPlan:
        """The same call on other rows."""
        checked: NetworkPlan = plan.checked
        dynamic = None if checked.dynamic == self.network.dynamic else checked.dynamic
        return self.network.plan(inputs, checked.outputs, dynamic)

    def _output_bytes(self, checked: NetworkPlan) -> int:
        """By the outputs' declared shapes. A size that no input gives counts as 1."""
        sizes = {
            name: size
            for spec in self.network.inputs
            for name, size in zip(spec.dimensions, checked.inputs[spec.name].shape, strict=False)
            if name
        }
        total = 0
        for spec in self.network.outputs:
            if spec.name in checked.outputs:
                axes = zip(spec.shape or (), spec.dimensions, strict=False)
                shape = [sizes.get(name or "", 1) if size is None else size for size, name in axes]
                total += math.prod(shape) * spec.dtype.itemsize
        return total


def _stacked(arrays: list[Array]) -> Array:
    """One after another along axis 0. Those of a shorter sequence are padded with zeros."""
    stacked = np.zeros((sum(map(len, arrays)), max(x.shape[1] for x in arrays)), arrays[0].dtype)
    start = 0
    for x in arrays:
        stacked[start : start + len(x), : x.shape[1]] = x
        start += len(x)
    return stacked
