import numpy as np
import pytest
import torch

import sparse8
from sparse8 import SparseLinear
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.peers import pytorch_ops as oracle

SCHEMES = pytest.mark.parametrize("scheme", [dict, oracle.per_tensor])


@SCHEMES
@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("shape", [(5, 8), (130, 260), (64, 4000), (64, 5000)])
def test_static_calls_are_equal_in_the_safe_range(scheme, activation, shape):
    packed = oracle.pack(scheme(random_state(*shape)), "fbgemm")
    layer, x = SparseLinear.from_state(oracle.serialized(packed)), random_input(37, shape[1]) // 2
    assert_same(layer(x, **PAIRS, activation=activation), oracle.static(packed, x, activation))


@SCHEMES
@pytest.mark.parametrize(
    ("shape", "sparsity", "index_type"),
    [
        ((3, 1000), 0.75, torch.int8),
        ((200, 1000), 0.2, torch.int16),
        ((400, 1000), 0.2, torch.int32),
    ],
)
def test_dynamic_calls_are_equal(scheme, shape, sparsity, index_type):
    state = random_state(*shape, sparsity=sparsity, zero_points=True)
    state = scheme(state)
    fields = oracle.serialized(oracle.pack(state, "qnnpack"))
    assert fields[7].dtype == index_type
    assert index_type == torch.int32 or fields[7].min() < 0
    x = random_input(9, shape[1], dtype=np.float32)
    assert_same(SparseLinear.from_state(fields)(x), oracle.dynamic(state, x))


def test_dynamic_calls_differ_only_where_pytorch_fuses_the_zero_point():
    layer = SparseLinear.from_dense(np.eye(64, dtype=np.int8), 1.0, bias=np.zeros(64))
    x = random_input(65536, 64, dtype=np.float32)
    scale, zero_point = sparse8.choose_qparams(*sparse8.min_max(x))
    fused = np.float32(x.astype(float) * float(1 / np.float32(scale)) + zero_point)
    rounds_apart = np.clip(np.rint(fused), 0, 255) != sparse8.quantize(x, scale, zero_point)
    assert_same(layer(x) != oracle.dynamic(layer.to_state(), x), rounds_apart)
    assert 0 < rounds_apart.mean() < 1e-5


@pytest.mark.parametrize("reduce_range", [False, True])
def test_choose_qparams_is_equal(reduce_range):
    rng = np.random.default_rng(0)
    bounds = rng.normal(size=(5000, 2)) * 10.0 ** rng.integers(-12, 12, (5000, 1))
    bounds[::7, 0] = 0
    for pair in np.sort(bounds.astype(np.float32)):
        expected = oracle.choose_qparams(pair, reduce_range)
        assert sparse8.choose_qparams(*pair, reduce_range=reduce_range) == expected
