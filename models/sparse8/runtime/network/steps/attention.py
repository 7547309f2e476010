"""Attention: checks a call's operands, and hands them to the kernel where they lie."""

import math

import numpy as np

from sparse8.graph import FusedNode, Graph
from sparse8.graph.fusions import Attention
from sparse8.kernels.operators import attention
from sparse8.kernels.operators.attention_plan import plan_attention
from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime.network.limits import OPTIMISM, CallBudget
from sparse8.runtime.network.steps.onnx_runtime import StepWithFallback
from sparse8.runtime.network.steps.step import Tensors
from sparse8.spec.values import Array

#: From this many queries, it pays to copy each head's keys and values together.
_MANY_QUERIES = 256


class AttentionStep(StepWithFallback):
    kind = "attention"

    def __init__(self, graph: Graph, node: FusedNode[Attention]) -> None:
        super().__init__(graph, node)
        self._fusion = node.fusion
        self._fill = int(np.float32(node.fusion.fill).view(np.int32))
        for kernel in (attention.attend, attention.describe_attention):
            kernel.load()

    def compute(self, tensors: Tensors, budget: CallBudget) -> list[Array] | None:
        fusion = self._fusion
        queries, keys, values = (
            tensors[fusion.queries],
            tensors[fusion.keys],
            tensors[fusion.values],
        )
        rank, scale = queries.ndim, fusion.scale
        if fusion.axis not in (-1, rank - 1) or min(rank, keys.ndim) < 2:
            return None
        if fusion.is_onnx_operator:
            if rank != 4 or not queries.shape[0] == keys.shape[0] == values.shape[0]:
                return None
            if keys.shape[:-1] != values.shape[:-1] or keys.ndim != 4 or not keys.size:
                return None
            keys = keys.swapaxes(-1, -2)
        if fusion.divides_by_root_of_features:
            scale /= math.sqrt(keys.shape[-2])
        if queries.shape[-2] >= _MANY_QUERIES and values.ndim > 1:
            budget.require(keys.nbytes + values.nbytes)
            keys = np.ascontiguousarray(keys.swapaxes(-1, -2)).swapaxes(-1, -2)
            values = np.ascontiguousarray(values)
        for name, divides in fusion.factors:
            factor = tensors[name]
            if factor.size != 1 or factor.ndim > 1 or not (number := factor.item()):
                return None
            scale = scale / number if divides else scale * number

        kept, kept_form = queries, None
        if fusion.condition:
            condition = tensors[fusion.condition]
            budget.require(5 * condition.size)
            kept = np.asarray(
                condition != 0 if fusion.keeps_if_true else condition == 0, np.int32, "C"
            )
            np.negative(kept, out=kept)
            kept_form = kept.shape, kept.strides
        biases = [tensors[name] for name in fusion.biases]
        plan = plan_attention(
            (queries.shape, queries.strides),
            (keys.shape, keys.strides),
            (values.shape, values.strides),
            kept_form,
            tuple([(bias.shape, bias.strides) for bias in biases]),
            self._fill,
        )
        if plan is None:
            return None
        if budget.is_limited:
            budget.require(plan.nbytes, plan.seconds / THREAD_POOL.count / OPTIMISM)
        out = plan.attend(scale, queries, keys, values, kept, biases)
        return None if out is None else [out[(0,) * (4 - rank)]]
