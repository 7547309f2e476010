"""A chain of states as a QCIR graph."""

from collections.abc import Sequence
from dataclasses import replace

from sparse8.errors import FormatError
from sparse8.formats.qcir.codec import Document, Node, check_size
from sparse8.formats.qcir.reader import PACKAGE
from sparse8.formats.qcir.tensors import Encoding, Tensor
from sparse8.spec.activations import ACTIVATIONS, NONE
from sparse8.spec.state import LayerState


def document_of(states: Sequence[LayerState]) -> Document:
    check_size(sum(state.out_features * state.in_features for state in states))
    nodes: list[Node] = []
    tensors: list[Tensor] = []

    def add(operator: str, name: str, width: int, pair: Encoding | None, *more: Tensor) -> None:
        """Add a node that reads the last tensor and `more`."""
        inputs = range(len(tensors) - 1, len(tensors) + len(more))
        tensors.extend([*more, _activation(f"{name}.output", width, pair)])
        nodes.append(Node(name, PACKAGE, operator, inputs, [len(tensors) - 1]))

    for index, state in enumerate(states):
        takes = _pair(state.input_scale, state.input_zero_point)
        gives = _pair(state.output_scale, state.output_zero_point)
        if not tensors:
            tensors.append(replace(_activation("input", state.in_features, takes), role="write"))
        if tensors[-1].encoding != takes:
            if takes and tensors[-1].encoding:
                raise FormatError(
                    f"QCIR can't hold layers[{index}].input_scale and input_zero_point: "
                    "they must equal the output pair of the layer before"
                )
            add("Quantize" if takes else "Dequantize", f"{index}.input", state.in_features, takes)
        activation = ACTIVATIONS[state.activation or NONE]
        product = gives if activation.only_clips else None
        add("FullyConnected", str(index), state.out_features, product, *_constants(state, index))
        if activation.operator:
            add(activation.operator, f"{index}.{state.activation}", state.out_features, gives)
    tensors[-1] = replace(tensors[-1], role="read")
    return Document("forward", nodes, tensors)


def _pair(scale: float | None, zero_point: int | None) -> Encoding | None:
    if scale is None or zero_point is None:
        return None
    return Encoding("scale_offset", (scale,), (-zero_point,))


def _activation(name: str, width: int, pair: Encoding | None) -> Tensor:
    return Tensor(name, (1, width), "ufixed8" if pair else "float32", "native", pair)


def _constants(state: LayerState, index: int) -> list[Tensor]:
    encoding = Encoding(
        "scale_offset" if state.per_tensor else "axis_scale_offset",
        tuple(state.weight_scales.tolist()),
        tuple(-zero_point for zero_point in state.weight_zero_points.tolist()),
    )
    matrix = state.to_dense()
    weight = Tensor(
        f"{index}.weight", matrix.shape, "sfixed8", "static", encoding, matrix.tobytes()
    )
    if state.bias is None:
        return [weight]
    bias = state.bias.astype("<f4").tobytes()
    return [weight, Tensor(f"{index}.bias", state.bias.shape, "float32", data=bias)]
