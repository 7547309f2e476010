"""Finds the layers of a graph of operators, and whether they form a plain chain."""

from collections.abc import Iterator, Sequence
from functools import partial

from sparse8.errors import FormatError, NotQuantizedError, shown
from sparse8.formats.chains.folding import can_follow, check_input_qparams, fold, is_harmless
from sparse8.formats.chains.operator_ir import Operator
from sparse8.formats.contents import COMPRESS_HINT, Contents, Entry, cannot_chain
from sparse8.graph.dag import Dag
from sparse8.spec.parameters import QParams
from sparse8.spec.state import LayerState

_BETWEEN_LAYERS = ("requantize", "identity", "quantize")
_MAX_FOLDED = 64
_ROUNDS_FLOATS = (
    "the file quantizes only its weight, and sparse8 rounds each row of its input to 8 bits too; "
    "check the accuracy on your own data"
)


class ChainFinder:
    def __init__(
        self,
        steps: Sequence[Operator],
        inputs: Sequence[str],
        outputs: Sequence[str],
        qparams_clip: bool,
    ) -> None:
        """With `qparams_clip`, any range may stand for a ReLU or a Clip that was folded into it."""
        self._inputs, self._outputs, self._qparams_clip = inputs, set(outputs), qparams_clip
        # With one producer a tensor, no walk from a layer or an input can go in a circle.
        self._dag = Dag(steps, outputs)
        if made := next(filter(self._dag.producers.__contains__, inputs), None):
            raise FormatError(f"the graph makes the tensor {shown(made)} twice")
        self.layers: dict[str, Operator] = {}
        for step in steps:
            if step.role != "other" and not (len(step.outputs) == 1 and step.outputs[0]):
                raise FormatError(f"{step.label} must have one output")
            if step.role == "linear":
                name = step.name or str(len(self.layers))
                while name in self.layers:
                    name += f"_{len(self.layers)}"
                self.layers[name] = step

    def contents(self) -> Contents:
        if not self.layers:
            raise NotQuantizedError(f"the graph holds no quantized linear layer; {COMPRESS_HINT}")
        try:
            chain = self._chain()
        except FormatError as obstacle:
            entries = {
                name: Entry(
                    step.shape,
                    partial(self._decode, step, may_curve=False),
                    partial(self._decode_before, step),
                    caveat=_ROUNDS_FLOATS if step.expects_floats else None,
                )
                for name, step in self.layers.items()
            }
            return Contents(entries, str(obstacle))
        names = {step: name for name, step in self.layers.items()}
        return Contents(
            {
                names[step]: Entry(
                    step.shape,
                    partial(self._decode, step, may_curve=True, ahead=ahead),
                    caveat=_ROUNDS_FLOATS if step.expects_floats and not ahead else None,
                )
                for step, ahead in chain.items()
            }
        )

    def followers(self, layer: Operator) -> Iterator[Operator]:
        """The steps after a layer, for as long as each is the only user of the one before."""
        step = self._dag.only_consumer(layer.outputs[0])
        for _ in range(_MAX_FOLDED):
            if step is None or step.role in ("linear", "other"):
                return
            yield step
            step = self._dag.only_consumer(step.outputs[0])

    def _feeds_layer(self, step: Operator) -> bool:
        after = self._dag.only_consumer(step.outputs[0])
        return after is not None and after.role == "linear"

    def _tail(self, layer: Operator, may_curve: bool = True) -> list[Operator]:
        """The layer, and the steps after it that fold into it."""
        tail = [layer]
        for step in self.followers(layer):
            if step.role == "quantize":
                # A chain hands on its output's qparams, so later ones must take their place.
                if self._feeds_layer(step) and not any(each.role == "requantize" for each in tail):
                    break
            elif not can_follow(tail, step) or (step.is_curved and not may_curve):
                break
            tail.append(step)
        return tail

    def _chain(self) -> dict[Operator, QParams | None]:
        """The layers in running order, each with the qparams ahead of it. Raises the obstacle."""
        if len(self._inputs) != 1 or len(self._outputs) != 1:
            counts = f"{len(self._inputs)} inputs and {len(self._outputs)} outputs"
            raise FormatError(f"the graph has {counts}, so it is not a plain chain")
        chain: dict[Operator, QParams | None] = {}
        ahead: list[Operator] = []
        tensor = self._inputs[0]
        while tensor not in self._outputs:
            step = self._dag.only_consumer(tensor)
            if step is None:
                users = ", ".join(user.label for user in self._dag.consumers[tensor][:3])
                raise FormatError(
                    f"the graph is not a plain chain: {shown(tensor)} feeds {users or 'nothing'}"
                )
            if step.role == "linear":
                chain[step], ahead = _qparams_ahead(ahead, step), []
                step = self._tail(step)[-1]
            elif step.role not in _BETWEEN_LAYERS:
                raise FormatError(f"the graph has {step.label}, which a chain can't run there")
            elif step.role != "identity":
                ahead.append(step)
            tensor = step.outputs[0]
        if ahead:
            raise FormatError(f"the graph has {ahead[0].label}, which a chain can't run there")
        if len(chain) != len(self.layers):
            raise FormatError("some layers feed no output")
        return chain

    def _decode_before(self, layer: Operator, following: str, is_stated: bool) -> LayerState:
        """If the layer feeds `following`, all that lies between must be run or refused."""
        target, tail = self.layers.get(following), self._tail(layer)
        pending: list[tuple[Operator, tuple[Operator, ...]]] = [(tail[-1], ())]
        seen, route = set(), None
        while pending:
            step, passed = pending.pop()
            for user in (user for tensor in step.outputs for user in self._dag.consumers[tensor]):
                if user is target:
                    route = max(route or (), passed, key=len)
                elif user.role != "linear" and user not in seen:
                    seen.add(user)
                    pending.append((user, (*passed, user)[:_MAX_FOLDED]))
        state = self._decode(layer, may_curve=route is not None)
        if target and route and not is_stated:
            kept = state.defaults.qparams("output") or target.input_qparams()
            for step in route:
                qparams = step.output_qparams() if step.role in _BETWEEN_LAYERS else None
                if step.role not in _BETWEEN_LAYERS or (
                    qparams and not (kept and is_harmless(qparams, kept))
                ):
                    raise cannot_chain(following, step.label)
        return state

    def _decode(self, layer: Operator, may_curve: bool, ahead: QParams | None = None) -> LayerState:
        tail = self._tail(layer, may_curve)
        last = next(step for step in reversed(tail) if step.role != "identity")
        written, after = last.output_qparams(), self._dag.only_consumer(tail[-1].outputs[0])
        feeds_layer = self._feeds_layer(tail[-1])
        if written and after and feeds_layer:
            check_input_qparams(after, written)
        ends_in_floats = not (written or feeds_layer)
        return fold(tail, layer.input_qparams() or ahead, self._qparams_clip or ends_in_floats)


def _qparams_ahead(steps: Sequence[Operator], layer: Operator) -> QParams | None:
    """The qparams that stand for these steps, which quantize and dequantize a layer's input."""
    if not steps:
        return None
    on_the_way = [(steps[0], arriving)] if (arriving := steps[0].input_qparams()) else []
    written = arriving
    for step in steps:
        check_input_qparams(step, written)
        if written := step.output_qparams():
            on_the_way.append((step, written))
    if written:
        check_input_qparams(layer, written)
    kept = layer.input_qparams() or (on_the_way[-1][1] if on_the_way else None)
    for step, qparams in on_the_way:
        # The numbers of an 8-bit input mean nothing under other qparams.
        if kept and qparams != kept and (arriving or not is_harmless(qparams, kept)):
            raise FormatError(
                f"the graph has {step.label} with the scale and zero point {qparams} ahead of a "
                f"layer whose input has {kept}, and a chain can't run both"
            )
    return kept
