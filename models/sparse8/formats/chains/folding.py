"""Folds the elementwise operators after a product into a layer's fields.

A layer computes `clip(activation(clip(product + bias)))`, and may then quantize its output.
Any other quantization on the way is dropped. Its rounding goes, but its range stays as bounds,
because quantizers fold a ReLU or a Clip into a tensor's range.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparse8.errors import FormatError
from sparse8.formats.chains.operator_ir import Bounds, Operator
from sparse8.formats.weights import qparams_fields
from sparse8.spec.activations import RELU
from sparse8.spec.parameters import QParams
from sparse8.spec.state import LayerState
from sparse8.spec.values import LARGEST_FLOAT, Array

_UNBOUNDED: Bounds = -math.inf, math.inf
_NOT_NEGATIVE: Bounds = 0.0, math.inf


def range_of(qparams: QParams) -> tuple[float, float]:
    """The least and the greatest value that a tensor with these qparams can hold."""
    scale, zero_point = qparams
    with np.errstate(over="ignore"):
        low, high = np.float32(scale) * np.array([-zero_point, 255 - zero_point], np.float32)
    return float(low), float(high)


def is_harmless(dropped: QParams, kept: QParams) -> bool:
    """Whether `kept` alone does what both quantizations do, within its own rounding."""
    (low, high), (kept_low, kept_high), step = range_of(dropped), range_of(kept), kept[0]
    return low <= kept_low + step and high >= kept_high - step and dropped[0] <= 2 * step


def check_input_qparams(step: Operator, written: QParams | None) -> None:
    if (read := step.input_qparams()) != written:
        raise FormatError(
            f"{step.label} reads its input with the scale and zero point {read}; "
            f"they must be {written}, as written"
        )


def can_follow(tail: Sequence[Operator], step: Operator) -> bool:
    """Whether `step` folds into a layer that so far is `tail`: a product, and what follows it."""
    if step.role in ("requantize", "identity") or step.activation == RELU:
        return True
    if any(each.is_curved for each in tail):
        return step.role == "clip" and step.width == 1
    return step.role in ("bias", "clip", "activation") and step.width in (1, *tail[0].shape[:1])


def fold(
    tail: Sequence[Operator],
    input_qparams: QParams | None,
    keeps_range: bool,
    unpruned_block: tuple[int, int] = (1, 4),
) -> LayerState:
    """With `keeps_range`, the range of the output's qparams bounds float output too."""
    layer = tail[0]
    assert layer.weights
    weights, epilogue, written = layer.weights(), _Epilogue(), None
    for step in tail:
        if step.role == "identity":
            continue
        if step is not layer:
            check_input_qparams(step, written)
        if step.bias:
            epilogue.add(step.bias())
        if step.bounds:
            epilogue.clip(step.bounds())
        if step.activation:
            epilogue.activate(step.activation)
        if written := step.output_qparams():
            epilogue.round(written)
    fields = epilogue.fields(keeps_range) | qparams_fields("input", input_qparams)
    if input_qparams == layer.input_qparams():
        fields |= layer.dynamic_fields
    bias = epilogue.bias
    if bias is not None and bias.size == 1:
        # A view, since an empty weight may claim any number of rows.
        bias = np.broadcast_to(bias, len(weights.matrix))
    return weights.to_state(bias, unpruned_block, **fields)


class _Epilogue:
    """What has happened to the product so far."""

    def __init__(self) -> None:
        self.bias: Array | None = None
        self._stages = {"linear": _UNBOUNDED, "output": _UNBOUNDED}
        self._stage = "linear"
        self._activation: str | None = None
        # The latest qparams may yet be the output's, so their range and later clips wait.
        self._qparams: QParams | None = None
        self._waiting: list[Bounds] = []

    def add(self, bias: Array) -> None:
        self._drop_qparams()
        low, high = self._stages["linear"]
        with np.errstate(all="ignore"):  # the state refuses what is not finite
            self._stages["linear"] = low + bias, high + bias
            self.bias = bias if self.bias is None else self.bias + bias

    def clip(self, bounds: Bounds) -> None:
        self._waiting.append(bounds)

    def activate(self, activation: str) -> None:
        if activation == RELU:
            return self.clip(_NOT_NEGATIVE)
        self._drop_qparams()
        self._stage, self._activation = "output", activation

    def round(self, qparams: QParams) -> None:
        if qparams != self._qparams:
            self._drop_qparams()
        self._apply_waiting()
        self._qparams = qparams

    def fields(self, keeps_range: bool) -> dict[str, Any]:
        # Zero is on every quantization grid. Another bound may not be, so none may round it.
        if any(bounds is not _NOT_NEGATIVE for bounds in self._waiting):
            self._drop_qparams()
        if self._qparams and keeps_range:
            self.clip(range_of(self._qparams))
        self._apply_waiting()

        fields = qparams_fields("output", self._qparams)
        for stage, (low, high) in self._stages.items():
            for name, bound, absent in (("min", low, -LARGEST_FLOAT), ("max", high, LARGEST_FLOAT)):
                finite = np.ravel(np.clip(bound, -LARGEST_FLOAT, LARGEST_FLOAT)).astype(np.float32)
                if (finite != absent).any():
                    finite = finite[:1] if (finite == finite[0]).all() else finite
                    fields[f"{stage}_{name}"] = finite if stage == "linear" else finite.item()
        if self._activation:
            fields["activation"] = self._activation
        elif "linear_min" in fields and fields["linear_min"].min() == 0:
            fields["activation"] = RELU
            if fields["linear_min"].size == 1:
                del fields["linear_min"]
        return fields

    def _drop_qparams(self) -> None:
        if self._qparams:
            self._waiting.insert(0, range_of(self._qparams))
        self._qparams = None
        self._apply_waiting()

    def _apply_waiting(self) -> None:
        # Two clips are one, whose bounds are the first one's, clipped by the second.
        for bounds in self._waiting:
            low, high = self._stages[self._stage]
            self._stages[self._stage] = np.clip(low, *bounds), np.clip(high, *bounds)
        self._waiting.clear()
