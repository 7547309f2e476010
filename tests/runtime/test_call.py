"""The public call, against the contract in plain NumPy."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparse8
from sparse8 import Sparse8Error, SparseLinear
from sparse8.spec.activations import GELU_TAIL
from tests import reference
from tests.layers import PAIRS, assert_same, random_input, random_state

UNIT = {"input_scale": 1.0, "input_zero_point": 0}
scales = st.floats(2**-10, 4, width=32)
block_sizes = st.sampled_from([1, 1, 2, 3, 4, 4, 5, 8, 16, 64])


@st.composite
def states(draw):
    defaults = {"activation": draw(st.sampled_from([None, "none", "relu"]))}
    for side in ("input", "output"):
        if draw(st.booleans()):
            defaults[f"{side}_scale"] = draw(scales)
            defaults[f"{side}_zero_point"] = draw(st.integers(0, 255))
    defaults["dynamic"] = draw(st.sampled_from([None, None, "tensor", "row"]))
    defaults["dynamic_rule"] = draw(st.sampled_from([None, "onnx"]))
    channels = draw(st.integers(1, 300))
    if draw(st.booleans()):
        middles = np.sin(np.arange(draw(st.sampled_from([1, channels]))))
        bounds = {"linear_min": middles - 2, "linear_max": middles + 3}
        bounds |= {"output_min": -1.5, "output_max": draw(st.sampled_from([-0.5, 2.5]))}
        defaults |= {name: bound for name, bound in bounds.items() if draw(st.booleans())}
    state = random_state(
        channels,
        draw(st.integers(1, 200) | st.integers(700, 1100)),
        (draw(block_sizes), draw(block_sizes)),
        draw(st.sampled_from([0, 0.3, 0.8, 0.97, 1])),
        seed=draw(st.integers(0, 1000)),
        zero_points=draw(st.booleans()),
        **defaults,
    )
    if draw(st.booleans()):
        state |= {name: state[name][:1] for name in ("weight_scales", "weight_zero_points")}
        state["per_tensor"] = True
    return state | ({} if draw(st.booleans()) else {"bias": None})


@st.composite
def calls(draw, state):
    dtype = draw(st.sampled_from([np.uint8, np.int8, np.float16, np.float32, np.float64]))
    leading = draw(st.sampled_from([(), (2, 3), (0,)]) | st.tuples(st.integers(1, 70)))
    x = random_input(*leading, state["in_features"], dtype=dtype, seed=draw(st.integers(0, 1000)))
    is_float, parameters = x.dtype.kind == "f", {}

    def give_pair(side, signed):
        parameters[f"{side}_scale"] = draw(scales)
        parameters[f"{side}_zero_point"] = draw(st.integers(0, 255)) - 128 * signed

    if draw(st.booleans()) or not (is_float or "input_scale" in state):
        give_pair("input", dtype == np.int8)
    elif is_float and draw(st.booleans()):
        parameters["dynamic"] = draw(st.sampled_from(["tensor", "row"]))
        for option in ("preserve_sparsity", "force_scale_power_of_two", "reduce_range"):
            parameters[option] = draw(st.booleans())
    chooses = is_float and "dynamic" in parameters | state
    static = "input_scale" in parameters or ("input_scale" in state and not chooses)
    datatype = draw(st.sampled_from([None, "UINT8", "INT8", "FP32", *["INT32"] * static]))
    if datatype:
        parameters["output_datatype"] = datatype
    if datatype not in ("FP32", "INT32") and (
        draw(st.booleans()) or (datatype and "output_scale" not in state)
    ):
        give_pair("output", datatype == "INT8")
    if datatype != "INT32" and draw(st.booleans()):
        parameters["activation"] = draw(st.sampled_from(["none", "relu"]))
    return x, parameters


@given(states(), st.data())
def test_any_layer_and_call_equals_the_reference(state, data):
    layer = SparseLinear.from_state(state)
    for _ in range(3):
        x, parameters = data.draw(calls(state))
        assert_same(layer(x, **parameters), reference.call(state, x, **parameters))


@given(states())
def test_the_state_comes_back(state):
    layer = SparseLinear.from_state(state)
    again = layer.to_state()
    assert_same(layer.to_dense(), reference.dense(state))
    assert_same(reference.dense(again), reference.dense(state))
    assert list(again) == list(state)
    for name in state.keys() - {"row_block_indices", "col_block_indices", "weight_values"}:
        assert_same(again[name], state[name])
    assert_same(SparseLinear.from_state(again).to_dense(), layer.to_dense())


@pytest.fixture(scope="module")
def state():
    return random_state(37, 50)


@pytest.fixture(scope="module")
def layer(state):
    return SparseLinear.from_state(state)


def test_a_stored_row_wise_default_keeps_an_outlier_row_from_the_others():
    layer = SparseLinear.from_dense([[1, 1, 1, 1]], 1.0, dynamic="row")
    x = np.float32([[1, 0, 0, 0], [1e6, 0, 0, 0]])
    assert layer(x)[0] == pytest.approx(1)
    assert layer(x, dynamic="tensor")[0] == 0


def test_the_onnx_rule_has_no_least_scale():
    x = np.float32([1e-5, 2e-5, 0, 0])
    assert SparseLinear.from_dense([[1, 1, 1, 1]], 1.0)(x) == 0
    as_onnx = SparseLinear.from_dense([[1, 1, 1, 1]], 1.0, dynamic_rule="onnx")
    assert as_onnx(x) == pytest.approx(3e-5, rel=0.01)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"linear_min": [0, 1, 2]}, "linear_min has 3 values; it must have 1 or 2"),
        ({"linear_min": [0, 2], "linear_max": 1}, r"linear_min\[1\] is 2.0; it must be at most"),
        ({"output_min": 1, "output_max": 0}, "output_min is 1.0; it must be at most output_max"),
        ({"output_max": np.nan}, "output_max is nan"),
    ],
)
def test_bad_bounds_are_refused(bounds, message):
    with pytest.raises(Sparse8Error, match=message):
        SparseLinear.from_dense([[1], [2]], 1.0, **bounds)


def test_padding_channels_never_overflow_an_answer_of_zero():
    layer = SparseLinear.from_dense(np.full((10, 64), 127, np.int8), 1e35)
    for rows in (1, 14, 70):
        assert not layer(np.zeros((rows, 64), np.uint8), **UNIT).any()


def test_pair_sums_do_not_saturate_at_int16():
    layer = SparseLinear.from_dense([[127, 127, 0, 0]], 1.0)
    x = np.full((1, 4), 255, np.uint8)
    assert layer(x, **UNIT, output_scale=512.0, output_zero_point=0).tolist() == [[127]]


def test_a_scaled_value_past_int32_saturates():
    layer = SparseLinear.from_dense([[127] * 4, [-127] * 4], 1.0)
    x = np.full(4, 255, np.uint8)
    assert layer(x, **UNIT, output_scale=1e-6, output_zero_point=9).tolist() == [255, 0]


def test_the_largest_sum_allowed_is_exact():
    layer = SparseLinear.from_dense(np.full((1, 33025), -128), 1.0, zero_points=127)
    x = np.full((9, 33025), 255, np.uint8)
    assert layer(x, **UNIT, output_datatype="INT32").tolist() == [[-255 * 255 * 33025]] * 9


def test_a_dynamic_call_leaves_no_trace(state, layer):
    a, b = random_input(3, 50, dtype="f4"), 100 * random_input(3, 50, dtype="f4", seed=2)
    for x in (a, b, a):
        assert_same(layer(x), reference.call(state, x))


def test_gelu_is_within_its_bound_and_feeds_the_quantizer():
    points = np.concatenate([np.linspace(-14, 14, 60001), [-3e38, -1e-30, 0, 1e-30, 3e38]])
    layer = SparseLinear.from_dense(np.zeros((len(points), 1), np.int8), 1.0, bias=points)
    x = np.zeros(1, np.uint8)
    real = layer(x, **UNIT, activation="gelu")
    np.testing.assert_allclose(real, reference.gelu(np.float32(points)), rtol=1e-6, atol=1e-6)
    output = {"output_scale": 0.013, "output_zero_point": -100, "output_datatype": "INT8"}
    expected = reference.quantize(real, 0.013, -100, np.int8)
    assert_same(layer(x, **UNIT, **output, activation="gelu"), expected)


@pytest.mark.parametrize("dtype", ["u1", "i1", "<f4", ">f4", "f8"])
def test_strides_byte_order_and_read_only_input(state, layer, dtype):
    x = random_input(100, 18, dtype=dtype)[::-2, ::3].T
    x.flags.writeable = False
    assert_same(layer(x, **PAIRS), reference.call(state, x, **PAIRS))


def test_blocks_in_any_order_with_anything_past_the_edge():
    state = random_state(5, 7, block=(4, 4), sparsity=0)
    blocks = state["weight_values"].reshape(4, 4, 4).copy()
    blocks[2:, 1:], blocks[1::2, :, 3] = 255, 7
    order = [1, 0, 3, 2]
    shuffled = {"col_block_indices": [1, 0, 1, 0], "weight_values": blocks[order].ravel()}
    x = random_input(3, 7)
    layer = SparseLinear.from_state(state | shuffled)
    assert_same(layer(x, **PAIRS), reference.call(state, x, **PAIRS))


def test_the_layer_owns_its_weights(state, layer):
    mine = copy.deepcopy(state)
    copies = [
        SparseLinear.from_state(mine),
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
    ]
    for array in (*mine.values(), *copies[0].to_state().values()):
        if isinstance(array, np.ndarray):
            array[:] = 1
    x = random_input(3, 50)
    for each in copies:
        assert_same(each(x, **PAIRS), reference.call(state, x, **PAIRS))
        assert_same(each.to_dense(), reference.dense(state))


def test_memory_follows_the_stored_values_not_the_width():
    state = random_state(2, 8, sparsity=0) | {"in_features": 2**31 - 1}
    state["col_block_indices"] = [0, 2**29 - 1, 5, 2**28]
    layer = SparseLinear.from_state(state)
    assert layer.nbytes < 10_000
    assert layer.to_state()["col_block_indices"].tolist() == state["col_block_indices"]


@pytest.mark.parametrize("block", [(1, 4), (8, 1), (4, 1), (4, 4)])
def test_ninety_percent_sparse_packs_to_55_percent(block):
    layer = SparseLinear.from_state(random_state(1024, 768, block, 0.9))
    assert layer.nbytes <= 0.55 * 1024 * 768


def test_a_changed_array_parameter_is_read_again(state, layer):
    x, scale = random_input(50), np.array(0.5)
    for scale[...] in (0.5, 0.25):
        pair = {"input_scale": scale, "input_zero_point": 3}
        assert_same(
            layer(x, **pair), reference.call(state, x, **pair | {"input_scale": float(scale)})
        )


@pytest.mark.parametrize(
    ("dtype", "parameters", "message"),
    [
        ("u1", {}, "uint8 input needs input_scale and input_zero_point"),
        ("u1", {"input_scale": 1.0}, "input_zero_point is absent"),
        ("u1", UNIT | {"output_zero_point": 3}, "output_scale is absent"),
        *[
            ("u1", UNIT | {"input_scale": bad}, "input_scale is .*positive normal")
            for bad in (0, -1.0, np.nan, 1e60, 1e-40, 10**400)
        ],
        ("u1", UNIT | {"input_scale": "1"}, "input_scale is '1'"),
        ("u1", UNIT | {"input_scale": True}, "input_scale is True"),
        ("u1", UNIT | {"input_scale": [1.0]}, "input_scale is .*one number"),
        ("u1", UNIT | {"input_zero_point": 256}, "input_zero_point is 256.*0 to 255"),
        ("u1", UNIT | {"input_zero_point": 1.5}, "input_zero_point is 1.5"),
        ("i1", UNIT | {"input_zero_point": 128}, "input_zero_point is 128.*-128 to 127"),
        ("u1", PAIRS | {"output_datatype": "INT8"}, "output_zero_point is 131.*-128 to 127"),
        ("u1", UNIT | {"ouput_scale": 1.0}, "'ouput_scale' is unknown"),
        ("u1", UNIT | {"self": 1, "x": 2, "dtype": 3}, "'self' is unknown"),
        ("u1", UNIT | {"activation": "tanh"}, "activation is 'tanh'.*none, relu, gelu"),
        ("u1", UNIT | {"output_datatype": "UINT8"}, "needs output_scale"),
        ("u1", PAIRS | {"output_datatype": "FP32"}, "no effect"),
        ("u1", UNIT | {"output_datatype": "INT32", "activation": "relu"}, "no effect"),
        ("u1", UNIT | {"dynamic": "row"}, "dynamic is 'row', which has no effect"),
        ("f4", UNIT | {"reduce_range": True}, "reduce_range is True, which has no effect"),
        ("f4", {"reduce_range": 1}, "reduce_range is 1.*true or false"),
        ("f4", {"output_datatype": "INT32"}, "INT32, which needs input_scale"),
        ("u1", UNIT | {"input_scale": 2e-38}, r"input_scale 2e-38 \* weight_scales.*normal"),
        ("u1", PAIRS | {"output_scale": 3e38}, r"/ output_scale 3e\+38.*normal"),
        ("u1", UNIT | {"input_scale": 3e38}, r"output\[0, \d+\] is -?inf"),
        ("i4", UNIT, "int32; it must be uint8, int8 or float"),
    ],
)
def test_bad_parameters_are_named(layer, dtype, parameters, message):
    with pytest.raises(Sparse8Error, match=message):
        layer(np.full((2, 50), 100, dtype), **parameters)


@pytest.mark.parametrize("parameters", [{}, UNIT, {"dynamic": "row"}])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e60])
@pytest.mark.parametrize("column", [0, 20, 49])
def test_input_that_is_not_finite_is_refused(layer, parameters, bad, column):
    x = np.ones((3, 50))
    x[2, column] = bad
    with pytest.raises(Sparse8Error, match=rf"input\[2, {column}\] is"):
        layer(x, **parameters)


@pytest.mark.parametrize("shape", [(), (49,), (50, 2), (0, 3)])
def test_the_wrong_width_is_refused(layer, shape):
    with pytest.raises(Sparse8Error, match="last dimension must be 50"):
        layer(np.zeros(shape, np.float32))


def test_errors_are_value_errors():
    assert issubclass(sparse8.Sparse8Error, ValueError)


def test_gelu_is_plain_float32_arithmetic_so_every_path_agrees():
    x = np.linspace(-13, 13, 5001, dtype=np.float32)
    size = np.minimum(abs(x), 12)
    power = np.polyval(np.float32(GELU_TAIL), size)
    for _ in range(4):
        power *= power
    layer = SparseLinear.from_dense(np.zeros((len(x), 1), np.int8), 1.0, bias=x)
    assert_same(layer([0.0], activation="gelu"), np.maximum(x, 0) - size * 0.5 / power)
