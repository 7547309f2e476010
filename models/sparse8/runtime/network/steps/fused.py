"""Steps in which a kernel of ours stands for several nodes."""

from collections.abc import Sequence

import numpy as np

from sparse8.kernels.operators import attention
from sparse8.kernels.operators.heads import heads_of
from sparse8.kernels.operators.layer_norm import LayerNorm
from sparse8.kernels.threads import TEAM
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.limits import OPTIMISM, Allowance
from sparse8.runtime.network.nodes import Node
from sparse8.runtime.network.patterns.attending import AttentionMatch
from sparse8.runtime.network.patterns.normalizing import NormMatch
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.runtime.network.steps.stretch import Stretch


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
        self._norm = LayerNorm(match.gains, match.shifts, match.epsilon, len(match.terms) == 2)
        self._row_shape, self._axis = (self._norm.width,), match.axis

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
        x, residual = tensors[self._x], tensors[self._residual]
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


class Attention(Fused):
    kind = "attention"

    def __init__(self, flow: Dataflow, match: AttentionMatch) -> None:
        masks = [name for name in (match.condition, match.bias) if name]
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
        if match.axis not in (-1, rank - 1):
            return None
        for name, divides in match.factors:
            factor = tensors[name]
            if factor.size != 1 or factor.ndim > 1 or not (number := factor.item()):
                return None
            scale = scale / number if divides else scale * number

        kept = bias = queries
        kept_form = bias_form = None
        if match.condition:
            condition = tensors[match.condition]
            allowance.require(5 * condition.size)
            kept = np.asarray(
                condition != 0 if match.keeps_if_true else condition == 0, np.int32, "C"
            )
            np.negative(kept, out=kept)
            kept_form = kept.shape, kept.strides
        if match.bias:
            bias = tensors[match.bias]
            bias_form = bias.shape, bias.strides
        heads = heads_of(
            (queries.shape, queries.strides),
            (keys.shape, keys.strides),
            (values.shape, values.strides),
            kept_form,
            bias_form,
            self._fill,
        )
        if heads is None:
            return None
        if allowance.is_limited:
            allowance.require(heads.nbytes, heads.seconds / TEAM.count / OPTIMISM)
        out = heads.attend(scale, queries, keys, values, kept, bias)
        return out if out is None or rank == 4 else out[(0,) * (4 - rank)]
