"""Steps in which a kernel of ours stands for several nodes."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from sparse8.kernels.operators import attention
from sparse8.kernels.operators.heads import heads_of
from sparse8.kernels.operators.layer_norm import LayerNorm
from sparse8.kernels.operators.pointwise import Pointwise
from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.limits import OPTIMISM, Allowance
from sparse8.runtime.network.nodes import Node
from sparse8.runtime.network.patterns.attending import AttentionMatch
from sparse8.runtime.network.patterns.normalizing import NormMatch
from sparse8.runtime.network.patterns.pointwise import PointwiseMatch
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.runtime.network.steps.stretch import Stretch

#: From this many queries, it pays to copy each head's keys and values together.
_MANY_QUERIES = 256


class Fused(Step):
    """Where a call's shapes or values don't suit the kernel, ONNX Runtime runs the nodes."""

    def __init__(
        self, flow: Dataflow, nodes: Sequence[Node], operands: Sequence[str], writes: Sequence[str]
    ) -> None:
        self._original = Stretch(flow, nodes, writes)
        super().__init__(writes[0], [*operands, *self._original.reads], writes)


class AddNorm(Fused):
    kind = "layer norm"
    writes_fresh_arrays = True

    def __init__(self, flow: Dataflow, match: NormMatch) -> None:
        writes = [match.output, *([match.sum] if match.sum else [])]
        super().__init__(flow, match.nodes, match.terms, writes)
        self._x, self._residual, self._sum = match.terms[0], match.terms[-1], match.sum
        self._norm = LayerNorm(
            match.gains, match.shifts, match.epsilon, len(match.terms) == 2, match.centres
        )
        self._row_shape, self._axis = (self._norm.width,), match.axis

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
        x, residual = tensors[self._x], tensors[self._residual]
        if x.shape != residual.shape:
            with suppress(ValueError):
                x, residual = np.broadcast_arrays(x, residual)
            allowance.require(3 * x.nbytes)  # with a copy of each
        shape = x.shape
        if (
            shape[-1:] != self._row_shape
            or residual.shape != shape
            or self._axis not in (-1, len(shape) - 1)
        ):
            self._original.run(tensors, dynamic, allowance)
            return
        if allowance.is_limited:
            allowance.require(x.nbytes * len(self.writes))
        out = sums = tensors[self.name] = np.empty(shape, np.float32)
        if self._sum:
            sums = tensors[self._sum] = np.empty(shape, np.float32)
        self._norm.apply(np.ascontiguousarray(x), np.ascontiguousarray(residual), sums, out)


class Elementwise(Fused):
    kind = "elementwise"
    writes_fresh_arrays = True

    def __init__(self, flow: Dataflow, match: PointwiseMatch) -> None:
        super().__init__(flow, match.nodes, [match.input], [match.output])
        self._x, self._row_shape = match.input, None if match.bias is None else match.bias.shape
        self._kernel = Pointwise(match.takes, match.bias, match.activation, match.gives)

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
        x, out = tensors[self._x], None
        if x.ndim and self._row_shape in (None, x.shape[-1:]):
            if allowance.is_limited:
                allowance.require(x.size * self._kernel.dtype.itemsize)
            out = self._kernel.apply(np.ascontiguousarray(x))
        if out is None:
            self._original.run(tensors, dynamic, allowance)
        else:
            tensors[self.name] = out


class Attention(Fused):
    kind = "attention"

    def __init__(self, flow: Dataflow, match: AttentionMatch) -> None:
        masks = [name for name in (match.condition, *match.biases) if name]
        factors = [name for name, _ in match.factors]
        operands = [match.queries, match.keys, match.values, *masks, *factors]
        super().__init__(flow, match.nodes, operands, [match.output])
        self._match = match
        self._fill = int(np.float32(match.fill).view(np.int32))
        for kernel in (attention.attend, attention.describe_attention):
            kernel.load()

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
        out = self._attend(tensors, allowance)
        if out is None:
            self._original.run(tensors, dynamic, allowance)
        else:
            tensors[self.name] = out

    def _attend(self, tensors: Tensors, allowance: Allowance) -> np.ndarray | None:
        match = self._match
        queries, keys, values = tensors[match.queries], tensors[match.keys], tensors[match.values]
        rank, scale = queries.ndim, match.scale
        if match.axis not in (-1, rank - 1) or min(rank, keys.ndim) < 2:
            return None
        if match.is_one_node:
            if rank != 4 or not queries.shape[0] == keys.shape[0] == values.shape[0]:
                return None
            if keys.shape[:-1] != values.shape[:-1] or keys.ndim != 4 or not keys.size:
                return None
            keys = keys.swapaxes(-1, -2)
        if match.divides_by_root_of_features:
            scale /= math.sqrt(keys.shape[-2])
        if queries.shape[-2] >= _MANY_QUERIES and values.ndim > 1:
            allowance.require(keys.nbytes + values.nbytes)
            keys = np.ascontiguousarray(keys.swapaxes(-1, -2)).swapaxes(-1, -2)
            values = np.ascontiguousarray(values)
        for name, divides in match.factors:
            factor = tensors[name]
            if factor.size != 1 or factor.ndim > 1 or not (number := factor.item()):
                return None
            scale = scale / number if divides else scale * number

        kept, kept_form = queries, None
        if match.condition:
            condition = tensors[match.condition]
            allowance.require(5 * condition.size)
            kept = np.asarray(
                condition != 0 if match.keeps_if_true else condition == 0, np.int32, "C"
            )
            np.negative(kept, out=kept)
            kept_form = kept.shape, kept.strides
        biases = [tensors[name] for name in match.biases]
        heads = heads_of(
            (queries.shape, queries.strides),
            (keys.shape, keys.strides),
            (values.shape, values.strides),
            kept_form,
            tuple([(bias.shape, bias.strides) for bias in biases]),
            self._fill,
        )
        if heads is None:
            return None
        if allowance.is_limited:
            allowance.require(heads.nbytes, heads.seconds / THREAD_POOL.count / OPTIMISM)
        out = heads.attend(scale, queries, keys, values, kept, biases)
        return out if out is None or rank == 4 else out[(0,) * (4 - rank)]
