"""From a graph of operators to layers: what the ONNX and QCIR readers share."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats.contents import COMPRESS_HINT, Contents, Entry, cannot_chain
from sparse8.formats.weights import Weights, pair_fields
from sparse8.spec.parameters import Pair
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

Role = Literal["linear", "bias", "relu", "gelu", "recode", "identity", "enter", "other"]
"""`recode` quantizes or dequantizes a layer's output; `enter` quantizes the next one's input."""
_GLUE = ("recode", "identity", "enter")


def nothing() -> None:
    return None


@dataclass(eq=False)
class Operator:
    """An operator. Its constants are read by the callables, and only if its layer is picked."""

    role: Role
    name: str
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    takes: Callable[[], Pair | None] = nothing
    gives: Callable[[], Pair | None] = nothing
    weights: Callable[[], Weights] | None = None
    bias: Callable[[], Array] | None = None
    shape: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        return f"the operator {shown(self.operator)} (node {shown(self.name)})"


class Graph:
    def __init__(
        self,
        steps: Sequence[Operator],
        inputs: Sequence[str],
        outputs: Sequence[str],
        folds_relu: bool,
    ) -> None:
        """With `folds_relu`, an output pair that has no negative values stands for a ReLU."""
        self._inputs, self._outputs, self._folds_relu = inputs, set(outputs), folds_relu
        self._users: dict[str, list[Operator]] = defaultdict(list)
        self._layers: dict[str, Operator] = {}
        made = set(inputs)
        for step in steps:
            for tensor in step.inputs:
                self._users[tensor].append(step)
            # With one maker a tensor, no walk from a layer or an input can go in a circle.
            for tensor in filter(None, step.outputs):
                if tensor in made:
                    raise FormatError(f"the graph makes the tensor {shown(tensor)} twice")
                made.add(tensor)
            if step.role != "other" and not (len(step.outputs) == 1 and step.outputs[0]):
                raise FormatError(f"{step.label} must have one output")
            if step.role == "linear":
                name = step.name or str(len(self._layers))
                while name in self._layers:
                    name += f"_{len(self._layers)}"
                self._layers[name] = step

    def contents(self) -> Contents:
        if not self._layers:
            raise FormatError(f"the graph holds no quantized linear layer; {COMPRESS_HINT}")
        order, obstacle = self._chain()
        names = {step: name for name, step in self._layers.items()}
        entries = {
            names[step]: Entry(
                step.shape,
                partial(self._decode, step, gelu=not obstacle),
                partial(self._decode_before, step) if obstacle else None,
            )
            for step in (names if obstacle else order)
        }
        return Contents(entries, obstacle)

    def _next(self, tensor: str) -> Operator | None:
        users = self._users.get(tensor, ())
        return users[0] if len(users) == 1 and tensor not in self._outputs else None

    def _tail(self, layer: Operator, gelu: bool = True) -> list[Operator]:
        """The layer, and the steps after it that fold into it."""
        tail, allowed = [layer], {"recode", "identity", "relu"}
        allowed |= {"gelu"} if gelu else set()
        allowed |= set() if layer.bias else {"bias"}
        while (step := self._next(tail[-1].outputs[0])) and step.role in allowed:
            tail.append(step)
            if step.role not in _GLUE:
                allowed -= {"bias"} if step.role == "bias" else {"bias", "relu", "gelu"}
        return tail

    def _chain(self) -> tuple[list[Operator], str | None]:
        """The layers in running order, or why the graph is not a plain chain."""
        if len(self._inputs) != 1 or len(self._outputs) != 1:
            counts = f"{len(self._inputs)} inputs and {len(self._outputs)} outputs"
            return [], f"the graph has {counts}, so it is not a plain chain"
        order, tensor = [], self._inputs[0]
        while tensor not in self._outputs:
            step = self._next(tensor)
            if step is None:
                users = ", ".join(user.label for user in self._users.get(tensor, [])[:3])
                return (
                    [],
                    f"the graph is not a plain chain: {shown(tensor)} feeds {users or 'nothing'}",
                )
            if step.role == "linear":
                order.append(step)
                step = self._tail(step)[-1]
            elif step.role not in _GLUE:
                return [], f"the graph has {step.label}, which sparse8 can't run there"
            tensor = step.outputs[0]
        return order, None if len(order) == len(self._layers) else "some layers feed no output"

    def _decode_before(self, layer: Operator, following: str, is_stated: bool) -> LayerState:
        """If the layer feeds `following`, all that lies between must be run or refused."""
        target = self._layers.get(following)
        pending: list[tuple[Operator, Operator | None]] = [(self._tail(layer)[-1], None)]
        seen, feeds = set(), False
        while pending:
            step, blocker = pending.pop()
            for user in (user for tensor in step.outputs for user in self._users.get(tensor, ())):
                if user is target:
                    if blocker and not is_stated:
                        raise cannot_chain(following, blocker.label)
                    feeds = True
                elif user.role != "linear" and user not in seen:
                    seen.add(user)
                    pending.append((user, blocker or (None if user.role in _GLUE else user)))
        return self._decode(layer, gelu=feeds)

    def _decode(self, layer: Operator, gelu: bool) -> LayerState:
        assert layer.weights
        weights = layer.weights()
        tail = self._tail(layer, gelu)
        bias = output = current = None
        fields: dict[str, Any] = pair_fields("input", layer.takes())
        for step in tail:
            if step.role == "identity":
                continue
            if step is not layer:
                _check_takes(step, current)
            if step.bias:
                bias = step.bias()
            if step.role in ("relu", "gelu"):
                fields["activation"] = step.role
            current = step.gives()
            output = current or (None if step.role in ("bias", "gelu") else output)
        if current and (after := self._next(tail[-1].outputs[0])) and after.role == "linear":
            _check_takes(after, current)
        if self._folds_relu and output and output[1] == 0:
            fields.setdefault("activation", "relu")
        if bias is not None:
            # A view, since an empty weight may claim any number of rows.
            bias = np.broadcast_to(bias, len(weights.matrix)) if bias.size == 1 else bias
        return weights.to_state(bias, **fields, **pair_fields("output", output))


def _check_takes(step: Operator, written: Pair | None) -> None:
    if (read := step.takes()) != written:
        raise FormatError(
            f"{step.label} reads its input with the pair {read}; it must be {written}, as written"
        )
