import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparse8
from sparse8 import Sparse8Error
from tests import reference
from tests.layers import assert_same, random_input

bounds = st.floats(-(2.0**100), 2.0**100, width=32) | st.floats(-(2.0**-6), 2.0**-6, width=32)
options = st.fixed_dictionaries(
    dict.fromkeys(("preserve_sparsity", "force_scale_power_of_two", "reduce_range"), st.booleans())
)


@given(bounds, bounds, st.sampled_from([(0, 255), (-128, 127), (-127, 127), (0, 15)]), options)
def test_choose_qparams_follows_the_contract(a, b, limits, options):
    arguments = min(a, b), max(a, b), *limits
    assert sparse8.choose_qparams(*arguments, **options) == reference.choose_qparams(
        *arguments, **options
    )


@given(st.lists(bounds, min_size=4, max_size=4), options)
def test_the_compiled_choice_follows_the_contract(x, options):
    layer = sparse8.SparseLinear.from_dense(np.eye(4, dtype=np.int8), 1.0)
    assert_same(layer(np.float32(x), **options), reference.call(layer.to_state(), x, **options))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0), "at most max"),
        ((np.nan, 1), "min is nan"),
        ((0, 1e60), "max is 1e"),
        ((0, 1, 3, 3), "qmin"),
    ],
)
def test_bad_bounds_are_refused(arguments, message):
    with pytest.raises(Sparse8Error, match=message):
        sparse8.choose_qparams(*arguments)


def test_ties_round_to_even_before_the_zero_point_is_added():
    assert sparse8.quantize([0.5, 1.5, 2.5], 1.0, 1).tolist() == [1, 3, 3]


def test_huge_values_saturate():
    assert sparse8.quantize([3e38, -3e38, 2.0**32], 1e-3, 0, np.int8).tolist() == [127, -128, 127]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (15,), (16,), (3, 43), (64,), (1000,)])
def test_quantize_dequantize_and_min_max(dtype, shape):
    x = random_input(*shape, dtype="f4")
    q = sparse8.quantize(x, 0.013, 17, dtype)
    assert_same(q, reference.quantize(x, 0.013, 17, dtype))
    assert_same(sparse8.dequantize(q, 0.013, 17), (q.astype("f4") - 17) * np.float32(0.013))
    assert sparse8.min_max(x) == ((x.min(), x.max()) if x.size else (0, 0))


@pytest.mark.parametrize("function", [sparse8.min_max, lambda x: sparse8.quantize(x, 1.0, 0)])
@pytest.mark.parametrize("at", [0, 70, 130])
def test_nan_is_refused(function, at):
    x = np.zeros(131)
    x[at] = np.nan
    with pytest.raises(Sparse8Error, match=rf"x\[{at}\] is nan"):
        function(x)


def test_other_datatypes_are_refused():
    with pytest.raises(Sparse8Error, match="dtype is"):
        sparse8.quantize([1.0], 1.0, 0, np.int16)
    with pytest.raises(Sparse8Error, match="q is of type int64"):
        sparse8.dequantize([1], 1.0, 0)


def test_requantization_scales_are_float32_and_normal():
    weights = np.float32([0.3, 7e-3])
    expected = np.float32(0.1) * weights / np.float32(0.7)
    assert_same(sparse8.requantization_scales(0.1, weights, 0.7), expected)
    with pytest.raises(Sparse8Error, match=r"output_scale.*\[1\] is .*positive normal"):
        sparse8.requantization_scales(0.1, weights, 1e36)


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (20, 4)])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_requantize_takes_out_both_zero_points(shape, per_channel, relu, with_bias, dtype):
    (rows, channels), rng = shape, np.random.default_rng(0)
    x, weight = rng.integers(0, 256, (rows, 9)), rng.integers(-128, 128, (channels, 9))
    count = channels if per_channel else 1
    multipliers, zeros = rng.uniform(-0.01, 0.01, count).astype("f4"), rng.integers(1, 9, count)
    bias = rng.integers(-5000, 5000, channels) * with_bias
    exact = (x - 100) @ (weight - zeros[:, None]).T
    scaled = (exact.astype("f4") + bias.astype("f4")) * multipliers
    actual = sparse8.requantize(
        x @ weight.T,
        multipliers,
        30,
        bias=bias,
        input_zero_point=100,
        weight_sums=weight.sum(1),
        weight_zero_points=zeros,
        input_sums=x.sum(1),
        in_features=9,
        relu=relu,
        dtype=dtype,
    )
    assert_same(actual, reference.to_8_bits(scaled, 30, dtype, relu))


def test_requantize_saturates_and_names_what_it_lacks():
    assert sparse8.requantize([2**31 - 1] * 2, [1e30, -1e30], 5).tolist() == [255, 0]
    with pytest.raises(Sparse8Error, match="weight_sums is absent"):
        sparse8.requantize([1], 1.0, 0, input_zero_point=3)
    with pytest.raises(Sparse8Error, match="multipliers has shape"):
        sparse8.requantize([1, 2, 3], [1.0, 2.0], 0)
