"""A chain of states as a QCIR graph."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from sparse8.errors import FormatError
from sparse8.formats.chains.folding import range_of
from sparse8.formats.qcir.codec import Document, Node, check_size
from sparse8.formats.qcir.reader import CHOICE_SUFFIXES, LOWER_BOUND, PACKAGE, UPPER_BOUND
from sparse8.formats.qcir.tensors import Encoding, Tensor
from sparse8.spec.activations import ACTIVATIONS, NONE, RELU
from sparse8.spec.state import LayerState

_Step = tuple[str, str, list[Tensor]]
"""An operator, its node's name and its constants."""


def document_of(states: Sequence[LayerState]) -> Document:
    check_size(sum(state.out_features * state.in_features for state in states))
    nodes: list[Node] = []
    tensors: list[Tensor] = []

    def add(operator: str, name: str, width: int, encoding: Encoding | None, *more: Tensor) -> None:
        """Add a node that reads the last tensor and `more`."""
        inputs = range(len(tensors) - 1, len(tensors) + len(more))
        tensors.extend([*more, _activation(f"{name}.output", width, encoding)])
        nodes.append(Node(name, PACKAGE, operator, inputs, [len(tensors) - 1]))

    for index, state in enumerate(states):
        takes = _qparams(state.input_scale, state.input_zero_point)
        gives = _qparams(state.output_scale, state.output_zero_point)
        if not tensors:
            tensors.append(replace(_activation("input", state.in_features, takes), role="write"))
        if tensors[-1].encoding != takes:
            if takes and tensors[-1].encoding:
                raise FormatError(
                    f"QCIR can't hold layers[{index}].input_scale and input_zero_point: "
                    "they must equal those of the output of the layer before"
                )
            add("Quantize" if takes else "Dequantize", f"{index}.input", state.in_features, takes)
        activation, is_last = ACTIVATIONS[state.activation or NONE], index == len(states) - 1
        is_saturated = _is_bounded_by_its_qparams(state)
        bounds = {} if is_saturated and activation.only_clips else _bounds(state, index)
        if is_saturated:
            bounds.pop("output", None)
        steps = [("FullyConnected", str(index), _constants(state, index))]
        steps += bounds.get("linear", [])
        if activation.operator:
            steps.append((activation.operator, f"{index}.{state.activation}", []))
        elif state.activation not in (None, NONE):
            raise FormatError(f"QCIR has no operator for the activation {state.activation}")
        steps += bounds.get("output", [])
        between = gives if activation.only_clips and not any(bounds.values()) else None
        for step in steps:
            operator, name, constants = step
            add(
                operator,
                name,
                state.out_features,
                gives if step is steps[-1] else between,
                *constants,
            )
        if is_saturated and is_last:
            add("Dequantize", f"{index}.float", state.out_features, None)
    tensors[-1] = replace(tensors[-1], role="read")
    return Document("forward", nodes, tensors)


def _is_bounded_by_its_qparams(state: LayerState) -> bool:
    """Whether the last bounds are just the output's range, so that they need no nodes."""
    if not (qparams := state.defaults.qparams("output")):
        return False
    last: tuple[Any, Any] = state.output_min, state.output_max
    if ACTIVATIONS[state.activation or NONE].only_clips:
        if last != (None, None):
            return False
        is_cut_by_relu = state.linear_min is None and state.activation == RELU
        last = 0.0 if is_cut_by_relu else state.linear_min, state.linear_max
    return all(np.all(bound == end) for bound, end in zip(last, range_of(qparams), strict=True))


def _bounds(state: LayerState, index: int) -> dict[str, list[_Step]]:
    """The nodes that clip before the activation, `linear`, and after it, `output`."""
    steps: dict[str, list[_Step]] = {"linear": [], "output": []}
    for stage, (end, operator) in product(steps, (("min", LOWER_BOUND), ("max", UPPER_BOUND))):
        if (bound := getattr(state, f"{stage}_{end}")) is not None:
            name, array = f"{index}.{stage}_{end}", np.array(bound, "<f4", ndmin=1)
            constant = Tensor(f"{name}.bound", array.shape, "float32", data=array.tobytes())
            steps[stage].append((operator, name, [constant]))
    return steps


def _qparams(scale: float | None, zero_point: int | None) -> Encoding | None:
    if scale is None or zero_point is None:
        return None
    return Encoding("scale_offset", (scale,), (-zero_point,))


def _activation(name: str, width: int, encoding: Encoding | None) -> Tensor:
    return Tensor(name, (1, width), "ufixed8" if encoding else "float32", "native", encoding)


def _constants(state: LayerState, index: int) -> list[Tensor]:
    encoding = Encoding(
        "scale_offset" if state.per_tensor else "axis_scale_offset",
        tuple(state.weight_scales.tolist()),
        tuple(-zero_point for zero_point in state.weight_zero_points.tolist()),
    )
    matrix = state.to_dense()
    choice = "".join(
        suffix
        for suffix, (field, value) in CHOICE_SUFFIXES.items()
        if getattr(state, field) == value
    )
    weight = Tensor(
        f"{index}.weight{choice}", matrix.shape, "sfixed8", "static", encoding, matrix.tobytes()
    )
    if state.bias is None:
        return [weight]
    bias = state.bias.astype("<f4").tobytes()
    return [weight, Tensor(f"{index}.bias", state.bias.shape, "float32", data=bias)]
