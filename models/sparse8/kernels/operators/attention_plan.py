"""Checks the shapes of attention's operands, and describes them to its kernel."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sparse8.kernels.compiler.pointers import CACHE_LINE
from sparse8.kernels.operators import attention
from sparse8.kernels.operators.attention import MAX_BIASES, AttentionJob
from sparse8.kernels.operators.float_panels import TILE
from sparse8.kernels.threads import THREAD_POOL
from sparse8.spec.values import Array

#: An array's shape and strides.
Strided = tuple[tuple[int, ...], tuple[int, ...]]
_SECONDS_A_VECTOR_PRODUCT = 0.4e-9
_FLOAT_BYTES = 4
_SET_BY_EACH_CALL = (
    *("claimed_heads", "claimed_scratch", "scale"),
    *("queries", "keys", "values", "kept", "first_bias", "second_bias", "out", "scratch"),
)


class AttentionPlan:
    """Attention over operands of fixed shapes and strides. Make one with `plan_attention`."""

    def __init__(
        self, scores: tuple[int, ...], features: tuple[int, int], strides: Array, **masks: int
    ) -> None:
        batches, heads, queries, keys = scores
        self._strides = strides
        self._out_shape = batches, queries, heads, features[1]
        self._count = batches * heads
        scratch_floats = attention.scratch_floats(keys, max(features))
        self._scratch_bytes = _FLOAT_BYTES * scratch_floats
        self._template = AttentionJob.new(
            batches=batches,
            heads=heads,
            query_count=queries,
            key_count=keys,
            key_features=features[0],
            value_features=features[1],
            scratch_floats=scratch_floats,
            strides=strides,
            out_pitch=heads * features[1],
            **masks,
            **dict.fromkeys(_SET_BY_EACH_CALL, 0),
        ).view(np.int64)
        #: Roughly, on one thread.
        tiles = self._count * -(-queries // TILE)
        self.seconds = tiles * keys * sum(features) * _SECONDS_A_VECTOR_PRODUCT
        self.nbytes = _FLOAT_BYTES * self._count * queries * features[1] + self._scratch_bytes

    def attend(
        self,
        scale: float,
        queries: Array,
        keys: Array,
        values: Array,
        kept: Array,
        biases: Sequence[Array],
    ) -> Array | None:
        """`[batch, head, query, feature]`, or None if it is not finite.

        It is a view in which each query's heads lie together, as the next layer wants them.
        """
        threads = THREAD_POOL.threads_for(self.seconds, self._count)
        job, out = self._template.copy(), np.empty(self._out_shape, np.float32)
        scratch = np.empty(threads * self._scratch_bytes + CACHE_LINE, np.uint8)
        describe = attention.describe_attention.call
        first_bias, second_bias = (*biases, queries, queries)[:MAX_BIASES]
        describe(job, scale, queries, keys, values, kept, first_bias, second_bias, out, scratch)
        failed = THREAD_POOL.run_parallel(attention.attend, job, threads)
        return None if failed else out.transpose(0, 2, 1, 3)


@lru_cache(maxsize=256)
def plan_attention(
    queries: Strided,
    keys: Strided,
    values: Strided,
    kept: Strided | None,
    biases: tuple[Strided, ...],
    fill: int,
) -> AttentionPlan | None:
    """None unless the kernel can take these operands. `keys` are `[..., feature, key]`.

    All have elements of four bytes. `fill` has the bits of the score that is not kept.
    """
    rank = len(queries[0])
    if not 2 <= rank <= 4 or min(len(keys[0]), len(values[0])) < 2 or len(biases) > MAX_BIASES:
        return None
    batches, heads, query_count, key_features = _four(queries[0], 1)
    key_count, value_features = keys[0][-1], values[0][-1]
    scores = batches, heads, query_count, key_count
    if (keys[0][-2], values[0][-2]) != (key_features, key_count):
        return None
    if 0 in (*scores, key_features, value_features):
        return None

    operands = {
        attention.QUERIES: (queries, (query_count, key_features)),
        attention.KEYS: (keys, (key_features, key_count)),
        attention.VALUES: (values, (key_count, value_features)),
        attention.KEPT: (kept, (query_count, key_count)),
    }
    for row, bias in enumerate(biases, attention.FIRST_BIAS):
        operands[row] = bias, (query_count, key_count)
    table = np.zeros((len(operands), 4), np.int64)
    for row, (form, matrix) in operands.items():
        if form is None:
            continue
        strides = _broadcast(form, (batches, heads, *matrix)) if len(form[0]) <= rank else None
        read_as_vectors = row not in (attention.KEYS, attention.VALUES) and matrix[1] > 1
        if strides is None or (read_as_vectors and strides[3] != 1):
            return None
        table[row] = strides
    masks = {"has_kept": kept is not None, "bias_count": len(biases), "fill": fill}
    return AttentionPlan(scores, (key_features, value_features), table, **masks)


def _broadcast(form: Strided, shape: tuple[int, ...]) -> list[int] | None:
    """The strides, in elements, that give an array this shape."""
    axes = list(zip(_four(form[0], 1), _four(form[1], 0), shape, strict=True))
    if any(size not in (1, wanted) or stride % _FLOAT_BYTES for size, stride, wanted in axes):
        return None
    return [0 if size == 1 else stride // _FLOAT_BYTES for size, stride, _ in axes]


def _four(numbers: tuple[int, ...], filler: int) -> tuple[int, ...]:
    return (filler,) * (4 - len(numbers)) + numbers
