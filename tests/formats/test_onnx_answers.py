"""What a chain gives is what ONNX Runtime gives, in the cases that are easy to get wrong."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from sparse8 import Sparse8Error, Sparse8Warning, formats
from tests.formats import graphs
from tests.formats.graphs import MICROSOFT, WIDTH, Builder, read

X = np.concatenate([graphs.samples(), graphs.samples(16, spread=6, seed=2)])
static_forms = pytest.mark.parametrize("form", ["QDQ", "QOperator"])


def check(model, tolerance, x=X, kind="chain"):
    """Gives the definition and its answer."""
    definition = read(model)
    assert definition.kind == kind
    (found,), (expected,) = graphs.by_sparse8(definition, x), graphs.by_onnx_runtime(model, x)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
    return definition, found


@static_forms
def test_a_clip_that_was_folded_into_the_output_pair_bounds_floats(form):
    g = Builder()
    model = g.model(g.Clip(g.Gemm(g.input(), 4 * g.weight(), g.bias()), -1.0, 1.0))
    _, found = check(graphs.quantized(model, form), 1 / 255 + 1e-6)
    assert (found.min(), found.max()) == pytest.approx((-1, 1), abs=0.005)


@static_forms
@pytest.mark.parametrize("layers", [None, ["fc"]])
def test_a_relu_that_was_folded_into_the_pair_before_the_bias_stays(form, layers):
    g = Builder()
    model = g.model(g.Add(g.Relu(g.MatMul(g.input(), g.weight(), name="fc")), g.bias()))
    model = graphs.quantized(model, form)
    layers = layers and list(formats.scan(model.SerializeToString(), "onnx").entries)
    (state,) = read(model, layers)
    np.testing.assert_allclose(state.linear_min, state.bias, atol=0.02)
    steps = graphs.runnable([state])(X, output_datatype="UINT8")
    expected = graphs.by_onnx_runtime(model, X)[0] / state.output_scale + state.output_zero_point
    assert np.abs(steps - np.rint(expected)).max() <= 1


@pytest.mark.parametrize(
    "ending",
    [
        lambda g, y: g.Clip(g.Relu(y), -3.0, -1.0),
        lambda g, y: g.Clip(g.paired(y, 0.004, 128), 2.0, 3.0),
        lambda g, y: g.Relu(g.Add(g.Clip(g.Add(y, g.bias()), -1.0, 1.0), g.bias())),
        lambda g, y: g.Clip(g.Gelu(g.Min(y, g.bias())), -0.1, 0.5),
        lambda g, y: g.Relu(g.Gelu(g.paired(y, 0.004, 200))),
        lambda g, y: g.paired(g.paired(y, 0.004, 20), 0.004, 100),
        lambda g, y: g.BiasGelu(y, g.bias(), **MICROSOFT),
        lambda g, y: g.Mul(g.Mul(y, 0.5), g.Add(1.0, g.Erf(g.Mul(y, 0.5**0.5)))),
    ],
)
def test_bounds_biases_and_pairs_fold_in_their_order(ending):
    g = Builder()
    check(g.model(ending(g, g.qdq_product(g.paired(g.input(), 0.05, 128)))), 0.0041)


@pytest.mark.parametrize(
    "ending",
    [
        lambda g, y: g.Add(g.Gelu(y), g.bias()),
        lambda g, y: g.Gelu(g.Gelu(y)),
        lambda g, y: g.Max(g.Gelu(y), g.bias()),
        lambda g, y: g.Mul(g.Mul(y, y), g.Add(1.0, g.Erf(g.Div(y, 2**0.5)))),
        lambda g, y: g.DequantizeLinear(g.QuantizeLinear(y, 0.1, np.uint8(9)), 0.2, np.uint8(9)),
    ],
)
def test_what_does_not_fold_makes_a_network(ending):
    g = Builder()
    model = g.model(ending(g, g.qdq_product(g.paired(g.input(), 0.0517, 128))))
    check(model, 1e-3, kind="network")


@pytest.mark.parametrize("stored_as", ["int8", "uint8", "floats"])
def test_a_weight_without_a_zero_point_keeps_its_type(stored_as):
    g = Builder()
    weight = g.int8_weight()
    if stored_as == "floats":
        weight = g.QuantizeLinear(weight * 0.01, 0.01, output_dtype=TensorProto.INT8)
    elif stored_as == "uint8":
        weight = weight.view(np.uint8)
    x = g.paired(g.input(), 0.05, 128)
    (state,), _ = check(g.model(g.MatMul(x, g.DequantizeLinear(weight, 0.01))), 1e-4)
    assert (state.to_dense() < state.weight_zero_points).any() == (stored_as != "uint8")


@pytest.mark.parametrize(("declared", "zero_point"), [(TensorProto.INT8, 128), (None, 0)])
def test_an_activation_without_a_zero_point_has_its_tensors_type(declared, zero_point):
    g = Builder()

    def paired(x):
        return g.DequantizeLinear(g.QuantizeLinear(x, 0.05, output_dtype=declared), 0.05)

    (state,), _ = check(g.model(paired(g.qdq_product(paired(g.input())))), 0.0251)
    assert state.input_zero_point == state.output_zero_point == zero_point


def test_an_int8_input_without_a_zero_point():
    g = Builder()
    x = g.DequantizeLinear(g.input(dtype=TensorProto.INT8), 0.05)
    check(g.model(g.qdq_product(x)), 1e-4, g.int8_weight())


@pytest.mark.parametrize(
    ("ahead", "kind"),
    [
        ((0.0517, 128), "chain"),
        ((0.0517, 0), "network"),
        ((0.011, 128), "network"),
        ((1.0, 128), "network"),
    ],
    ids=["the same", "a relu", "a clip", "coarse"],
)
def test_a_pair_ahead_of_the_first_layer_is_run(ahead, kind):
    g = Builder()
    model = g.model(g.qdq_product(g.paired(g.paired(g.input(), *ahead), 0.0517, 128), "fc"))
    check(model, 1e-4, kind=kind)
    assert read(model, ["fc"])[0].input_zero_point == 128


def test_a_pair_between_picked_layers_is_not_skipped():
    g = Builder()
    hidden = g.qdq_product(g.paired(g.input(), 0.05, 128), "first")
    cut = g.paired(g.paired(hidden, 0.05, 0), 0.05, 128)
    model = g.model(g.qdq_product(cut, "second"), hidden)
    with pytest.raises(Sparse8Error, match=r"'QuantizeLinear'.* between it and 'second'"):
        read(model, ["first", "second"])
    found = graphs.by_sparse8(read(model, ["first:relu", "second"]), X)[0]
    np.testing.assert_allclose(found, graphs.by_onnx_runtime(model, {"x": X})[0], atol=0.04)


@pytest.mark.parametrize("size", [1e-5, 1e-20, 0])
def test_dynamic_quantization_has_no_least_scale(size):
    g = Builder()
    model = graphs.quantized(g.model(g.MatMul(g.input(), g.weight())), "dynamic")
    _, found = check(model, size * 1e-5, graphs.samples() * np.float32(size))
    assert found.std(dtype=np.float64) == pytest.approx(size, rel=0.2, abs=0)


def test_a_layer_with_only_its_weight_quantized_is_not_coarsened_by_another_row():
    g = Builder()
    x = graphs.samples()
    x[0] *= 1000
    model = g.model(g.qdq_product(g.input()))
    with pytest.warns(Sparse8Warning, match="quantizes only its weight"):
        states = read(model)
    found, expected = graphs.by_sparse8(states, x)[0], graphs.by_onnx_runtime(model, x)[0]
    np.testing.assert_allclose(found[1:], expected[1:], atol=0.03)


@pytest.mark.parametrize("scales", [0.0005, np.linspace(0.0004, 0.0009, WIDTH)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_sparsemls_form(scales, has_bias):
    g = Builder(opset=11)
    x = g.input()
    for is_last in (False, True):
        q = g.QuantizeLinear(x, 0.0517, np.uint8(120))
        weight = g.int8_weight().view(np.uint8) ^ 128
        sums = g.MatMulInteger(q, weight, np.uint8(120), np.uint8(128))
        if has_bias:
            sums = g.Add(sums, g.rng.integers(-3000, 3000, WIDTH).astype(np.int32))
        x = g.Mul(g.Cast(sums, to=TensorProto.FLOAT), scales)
        x = x if is_last else g.Relu(x)
    states, _ = check(g.model(x), 1e-4)
    assert [state.activation for state in states] == ["relu", None]
    assert states[0].input_scale == np.float32(0.0517)


@pytest.mark.parametrize("fused", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
@pytest.mark.parametrize("has_extras", [True, False])
def test_the_operators_that_onnx_runtimes_optimizer_writes(fused, has_extras):
    g = Builder()
    scales = np.linspace(0.01, 0.02, WIDTH)
    extras = [np.arange(WIDTH, dtype=np.int8), g.bias()] if has_extras else []
    if fused == "DynamicQuantizeMatMul":
        y = g.DynamicQuantizeMatMul(g.input(), g.int8_weight(), scales, *extras, **MICROSOFT)
    else:
        q, scale, zero = g.DynamicQuantizeLinear(g.input(), outputs=3)
        y = g.MatMulIntegerToFloat(q, g.int8_weight(), scale, scales, zero, *extras, **MICROSOFT)
    check(g.model(y), 1e-4)


def test_the_form_that_torch_onnx_export_gives_an_int8_module():
    g = Builder(opset=13)

    def constant(value):
        return g.Constant(value=numpy_helper.from_array(np.asarray(value)))

    def paired(x, scale, zero_point):
        pair = constant(np.float32(scale)), constant(np.uint8(zero_point))
        return g.DequantizeLinear(g.Cast(g.QuantizeLinear(x, *pair), to=TensorProto.UINT8), *pair)

    weight = g.DequantizeLinear(constant(g.int8_weight()), np.float32([0.01]), np.int8([0]))
    zero = helper.make_tensor("zero", TensorProto.INT32, [1], [0])
    zeros = g.Cast(g.ConstantOfShape(np.array([1]), value=zero), to=TensorProto.INT32)
    bias = g.DequantizeLinear(np.arange(WIDTH, dtype=np.int32) * 500, np.float32([5e-4]), zeros)
    y = g.Gemm(paired(g.input(), 0.05, 128), weight, bias, transB=1)
    check(g.model(paired(y, 0.1, 100)), 0.0501)


@pytest.mark.parametrize("form", graphs.FORMS)
@pytest.mark.parametrize("format", formats.WRITABLE)
@pytest.mark.parametrize("activation", ["Identity", "Relu", "Gelu"])
def test_converting_keeps_bounds_and_rules(form, format, activation):
    g = Builder()
    hidden = getattr(g, activation)(g.Add(g.Relu(g.MatMul(g.input(), g.weight())), g.bias()))
    y = g.Clip(getattr(g, activation)(g.Gemm(hidden, g.weight(), g.bias())), -1.0, 1.0)
    states = read(graphs.quantized(g.model(y), form))
    converted = formats.read(formats.write(states, format), format)
    for x in (X, X * np.float32(1e-5)):
        np.testing.assert_array_equal(graphs.by_sparse8(converted, x), graphs.by_sparse8(states, x))
