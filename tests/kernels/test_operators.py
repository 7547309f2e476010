import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparse8.kernels.operators.attention_plan import plan_attention
from sparse8.kernels.operators.elementwise import ElementwiseKernel
from sparse8.kernels.operators.layer_norm import LayerNormKernel
from sparse8.kernels.threads import THREAD_POOL
from sparse8.spec.network import TensorQuantization
from tests.layers import assert_same, random_input


def attend(scale, queries, keys, values, bias):
    forms = [(each.shape, each.strides) for each in (queries, keys, values, bias)]
    heads = plan_attention(*forms[:3], None, (forms[3],), 0)
    return heads.attend(scale, queries, keys, values, queries, [bias])


def floats(*shape, seed):
    return random_input(*shape, dtype=np.float32, seed=seed)


def operands(query_count, key_count, key_features, value_features):
    return (
        floats(2, query_count, 3, key_features, seed=0).transpose(0, 2, 1, 3),
        floats(2, key_count, 3, key_features, seed=1).transpose(0, 2, 3, 1),
        floats(2, 1, key_count, value_features, seed=2),
        floats(2, 1, query_count, key_count, seed=3),
    )


@given(sizes=st.tuples(*[st.integers(1, 70)] * 4), scale=st.sampled_from([0.02, 0.2]))
def test_attention_is_close_to_double_precision(sizes, scale):
    queries, keys, values, bias = operands(*sizes)
    scores = queries.astype(np.float64) @ keys * scale + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True) @ values
    np.testing.assert_allclose(attend(scale, queries, keys, values, bias), expected, atol=2e-5)


def test_the_exponential_over_its_whole_range():
    scores = -np.linspace(0, 120, 4001, dtype=np.float32)
    bias = np.stack([np.zeros_like(scores), scores], 1)
    values = np.array([[0], [1]], np.float32)
    zeros = np.zeros((len(scores), 1), np.float32)
    weights = attend(1, zeros, zeros[:2].T, values, bias).ravel()
    expected = 1 / (1 + np.exp(-scores.astype(np.float64)))
    np.testing.assert_allclose(weights, expected, rtol=1e-5, atol=1e-37)
    np.testing.assert_allclose(weights[:100], expected[:100], rtol=6e-7)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(4))
def test_attention_gives_up_on_what_is_not_finite(operand, poison):
    arrays = operands(5, 9, 8, 8)
    arrays[operand][1, 0, 2, 3] = poison
    assert attend(0.1, *arrays) is None


@given(rows=st.integers(0, 20), width=st.integers(2, 200), mean=st.sampled_from([0, 100]))
def test_layer_norm_is_close_to_double_precision(rows, width, mean):
    x, residual = floats(rows, width, seed=0) + mean, floats(rows, width, seed=1)
    gains, shifts = floats(2, width, seed=2)
    sums, out = np.empty((2, rows, width), np.float32)
    LayerNormKernel(gains, shifts, 0.5, True).apply(x, residual, sums, out)
    assert_same(sums, x + residual)
    centred = sums - sums.mean(-1, np.float64, keepdims=True)
    expected = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 0.5) * gains + shifts
    np.testing.assert_allclose(out, expected, atol=3e-6 * (1 + mean / 2))


def test_threads_give_the_same_bits():
    arrays, x = operands(200, 200, 64, 64), floats(4000, 768, seed=0)
    norm, before, results = LayerNormKernel(x[0], x[1], 1e-5, False), THREAD_POOL.count, []
    try:
        for threads in (1, 3):
            THREAD_POOL.resize(threads)
            out = np.empty_like(x)
            norm.apply(x, x, out, out)
            results.append((attend(0.1, *arrays), out))
    finally:
        THREAD_POOL.resize(before)
    for alone, shared in zip(*results, strict=True):
        assert_same(shared, alone)


def coding(dtype, scale, step):
    return dtype and TensorQuantization(scale, int(np.iinfo(dtype).min) + step, np.dtype(dtype))


@given(
    shape=st.tuples(st.integers(0, 40), st.integers(2, 150)),
    dtypes=st.tuples(*[st.sampled_from([None, np.uint8, np.int8])] * 2),
    step=st.integers(0, 255),
    has_bias=st.booleans(),
    activation=st.sampled_from(["none", "relu"]),
)
def test_pointwise_rounds_as_onnx(shape, dtypes, step, has_bias, activation):
    # Odd inputs fall half way between two output steps.
    takes, gives = coding(dtypes[0], 0.015, 255 - step), coding(dtypes[1], 0.03, step)
    bias = floats(shape[1], seed=1) if has_bias else None
    x = expected = random_input(*shape, dtype=dtypes[0] or np.float32)
    if takes:
        expected = (x.astype(np.float32) - takes.zero_point) * np.float32(takes.scale)
    expected = expected + bias if has_bias else expected
    expected = np.maximum(expected, 0) if activation == "relu" else expected
    if gives:
        steps, limits = np.rint(expected / np.float32(gives.scale)), np.iinfo(gives.dtype)
        expected = np.clip(steps + gives.zero_point, limits.min, limits.max).astype(gives.dtype)
    out = ElementwiseKernel(takes, bias, activation, gives).apply(x)
    np.testing.assert_array_equal(out, expected, strict=True)
