"""Changes to files that ONNX Runtime's quantizer wrote. tests/peers compares the answers."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from sparse8 import Sparse8Error, formats
from tests import reference
from tests.formats.samples import CHAIN, FIXTURES


def load(style="qdq"):
    return onnx.load(FIXTURES / f"onnx/{style}.onnx")


def read(model, layers=None):
    return formats.read(model.SerializeToString(), "onnx", layers)


def constant(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def reader_of(model, name):
    return next(node for node in model.graph.node if name in node.input)


def real_weights(state):
    steps = reference.dense(state.to_fields()).astype(int) - state.weight_zero_points[:, None]
    return steps * state.weight_scales[:, None]


def sixteen_bit_input(model):
    constant(model, "x_zero_point").CopyFrom(numpy_helper.from_array(np.uint16(9), "x_zero_point"))


def scales_along_the_input(model):
    reader_of(model, "w0_quantized").attribute[0].i = 0


def block_wise_scales(model):
    reader_of(model, "w0_quantized").attribute.append(helper.make_attribute("block_size", 4))


def short_weight(model):
    constant(model, "w0_quantized").dims[0] = 17


@pytest.mark.parametrize("style", ["qdq", "qoperator", "dynamic"])
def test_each_style_gives_the_same_chain(style):
    states = read(load(style))
    assert [state.activation for state in states] == ["relu", None]
    assert [state.input_scale is None for state in states] == [style == "dynamic"] * 2
    for state, expected in zip(states, CHAIN, strict=True):
        # The quantizer chooses other scales for each style, so each is half a step from the floats.
        step = max(state.weight_scales.max(), expected.weight_scales.max())
        np.testing.assert_allclose(real_weights(state), real_weights(expected), atol=step)
        np.testing.assert_allclose(state.bias, expected.bias, atol=0.02)


def test_the_last_pair_is_the_output_pair():
    model = load()
    assert read(model)[1].output_scale == numpy_helper.to_array(constant(model, "y1_scale"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (sixteen_bit_input, "16-bit"),
        (scales_along_the_input, "scales along the input axis"),
        (block_wise_scales, "block-wise scales"),
    ],
)
def test_a_layer_that_cannot_run_is_named_and_blocks_no_other(change, message):
    change(model := load())
    with pytest.raises(Sparse8Error, match=f"layer 'fc0': .*{message}"):
        read(model, ["fc0"])
    assert len(read(model, ["fc1"])) == 1
    network = read(model)
    assert list(network.layers) == ["fc1"]
    assert message in network.left_out["fc0"]


def test_a_damaged_weight_is_named():
    short_weight(model := load())
    with pytest.raises(Sparse8Error, match="'w0_quantized' is damaged"):
        read(model)
    assert len(read(model, ["fc1"])) == 1


def test_an_operator_is_never_skipped():
    model = load("dynamic")
    reader_of(model, "y0").op_type = "Tanh"
    with pytest.raises(Sparse8Error, match="Tanh"):
        read(model, ["fc0_quant", "fc1_quant"])
    assert [node.op_type for node in read(model).model.graph.node] == ["Linear", "Tanh", "Linear"]
