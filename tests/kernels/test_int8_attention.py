"""Attention in 8 bits, against its definition in floats."""

import numpy as np
import pytest

from sparse8.kernels.compiler.pointers import CACHE_LINE
from sparse8.kernels.operators import int8_attention
from sparse8.kernels.operators.attention import AttentionJob
from sparse8.kernels.threads import THREAD_POOL
from tests.kernels.test_kernels import fenced


def attend(queries, keys, values, scale):
    """The kernel's answer, or None. Reading or writing past any array crashes the test."""
    (count, key_features), features = keys.shape, values.shape[1]
    size = 4 * int8_attention.scratch_floats(count, max(key_features, features)) + CACHE_LINE
    arrays = {
        "queries": fenced(np.float32(queries)),
        "keys": fenced(np.float32(keys)),
        "values": fenced(np.float32(values)),
        "out": fenced(np.zeros(values.shape, np.float32)),
        "scratch": fenced(np.full(size, 0xFF, np.uint8)),
        "strides": np.repeat([key_features] * 2 + [features] * 3, 4),
    }
    sizes = {"query_count": count, "key_count": count, "key_features": key_features}
    sizes["value_features"] = features
    unused = dict.fromkeys(AttentionJob.__annotations__, 0)
    job = AttentionJob.new(**unused | arrays | sizes | {"scale": scale, "out_pitch": features})
    return None if THREAD_POOL.run_parallel(int8_attention.attend_int8, job, 1) else arrays["out"]


def in_floats(queries, keys, values, scale):
    scores = queries @ keys.T * scale
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True) @ values


@pytest.mark.parametrize("shape", [(1, 16), (33, 32), (70, 48), (515, 64), (34, 256)])
def test_it_is_close_to_floats(shape):
    queries, keys, values = np.random.default_rng(0).normal(size=(3, *shape))
    operands = queries, keys + 5, values, shape[1] ** -0.5
    expected = in_floats(*operands)
    assert np.linalg.norm(attend(*operands) - expected) < 0.04 * np.linalg.norm(expected)


@pytest.mark.parametrize("widths", [(16, 64), (256, 16)])
def test_keys_and_values_may_differ_in_width(widths):
    normal = np.random.default_rng(0).normal
    operands = *normal(size=(2, 70, widths[0])), normal(size=(70, widths[1])), widths[0] ** -0.5
    expected = in_floats(*operands)
    assert np.linalg.norm(attend(*operands) - expected) < 0.04 * np.linalg.norm(expected)


def test_extreme_products_do_not_saturate():
    """Every query, key and value is at an end of its range, so rounding loses nothing."""
    signs = np.resize([[1.0], [1.0], [-1.0]], (40, 1)) * np.ones(64)
    operands = signs, signs, signs, 0.05
    np.testing.assert_allclose(attend(*operands), in_floats(*operands), atol=0.005)


def test_weights_that_round_to_zero_still_count():
    keys, values = np.zeros((2, 500, 16))
    keys[0], values[1:] = 7 / 16, 1  # each other key has under a thousandth of the first's weight
    operands = np.ones((500, 16)), keys, values, 1
    np.testing.assert_allclose(attend(*operands), in_floats(*operands), atol=0.005)


def test_scores_too_large_for_it_are_a_fault():
    x = np.random.default_rng(0).normal(size=(32, 16)) * 1e4
    assert attend(x, x, x, 1) is None
