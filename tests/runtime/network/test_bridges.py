"""Light nodes between our layers, which need no trip to ONNX Runtime."""

import numpy as np
import pytest

from sparse8 import Network
from sparse8.errors import TensorError
from tests.runtime.network.graphs import WIDTH, checked_steps, floats, state_of, unfused

CONSTANTS = {
    "bias": floats(WIDTH, seed=1),
    "scale": 0.02,
    "scales": np.linspace(0.01, 0.03, WIDTH),
    "unsigned": np.uint8(100),
    "signed": np.int8(-20),
    "half": 0.5,
    "one": 1.0,
    "root": 2**0.5,
    "inverse_root": 0.5**0.5,
    "near_root": 1.41,
    "last": -1,
    "past": 4,
    "middle": [1],
    "sizes": [1, 3],
}


def between(nodes, opset=17):
    nodes = nodes.replace(";", "\n")
    text = f"g (float[n, m, 24] x) => (float[] y) {{\n h = LAYER a (x)\n {nodes}\n }}"
    return state_of(text, CONSTANTS, opset=opset)


GELU = "d = Div(h, root); e = Erf(d); s = Add(e, one); p = Mul(h, s); y = Mul(p, half)"
PAIRED = "q = QuantizeLinear(h, scale, unsigned); y = DequantizeLinear(q, scale, unsigned)"
TAKEN = {
    PAIRED: True,
    PAIRED.replace("unsigned", "signed"): True,
    PAIRED.replace(", unsigned", ""): True,
    PAIRED.replace("y =", "d =") + "; a = Add(bias, d); y = Relu(a)": True,
    PAIRED.replace("Linear", "Linear<axis=2>").replace("scale, unsigned", "scales"): False,
    "r = Relu(h); y = Add(r, bias)": True,
    "n = LayerNormalization(h, bias, bias);" + PAIRED.replace("(h", "(n"): True,
    GELU: True,
    GELU.replace("Div(h, root)", "Mul(inverse_root, h)"): True,
    GELU.replace("Mul(h, s); y = Mul(p, half)", "Mul(half, h); y = Mul(s, p)"): True,
    GELU.replace("Div(h, root)", "Div(root, h)"): False,
    GELU.replace("Div(h", "Mul(h"): False,
    GELU.replace("root", "near_root"): False,
    GELU.replace("Mul(h, s)", "Mul(d, s)"): False,
    GELU.replace("one", "half"): False,
    "y = Gather<axis=-2>(h, last)": True,
    "y = Gather<axis=1>(h, middle)": False,
    "p, y = Split<axis=1>(h)": True,
    "p, q = Split<axis=1>(h, sizes); y = Squeeze(p, middle)": True,
}


@pytest.mark.parametrize("nodes", TAKEN)
def test_each_keeps_its_meaning(ran, nodes):
    state, inputs = between(nodes), {"x": floats(3, 4, WIDTH)}
    ours = Network(state)(inputs)["y"]
    assert (not ran) == TAKEN[nodes]
    np.testing.assert_allclose(ours, unfused(state)(inputs)["y"], atol=2e-6, strict=True)


def test_an_uneven_split_is_left_to_onnx_runtime():
    state = between("p, y = Split<axis=1, num_outputs=2>(h)", opset=18)
    checked_steps(state, {"x": floats(3, 5, WIDTH)})


@pytest.mark.parametrize(
    "nodes", ["y = Gather(h, past)", "y = Squeeze(h, middle)", "p, y = Split(h, sizes)"]
)
def test_a_part_that_is_not_there_is_an_error(nodes):
    with pytest.raises(TensorError, match="cannot run on the inputs"):
        Network(between(nodes))(floats(3, 4, WIDTH))


def test_values_that_are_not_finite_are_quantized_as_by_onnx_runtime():
    text = """g (float[n, 24] x) => (float[n, 24] y) {
        q = QuantizeLinear(x, scale, unsigned)
        h = DequantizeLinear(q, scale, unsigned)
        y = LAYER a (h)
    }"""
    state, x = state_of(text, CONSTANTS), floats(2, WIDTH)
    x[0, :3] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(Network(state)(x), unfused(state)(x))


RESHAPING = """g (float[n, 24] x, int64[k] shape) => (float[] y) {
    h = LAYER a (x)
    r = Reshape(h, shape)
    y = LAYER b (r)
}"""


@pytest.mark.parametrize("shape", [[0, 0], [2, -1, 24], [0, 1, -1]])
def test_reshapes_between_layers(ran, shape):
    checked_steps(state_of(RESHAPING), {"x": floats(6, WIDTH), "shape": np.array(shape)})
    assert not ran


@pytest.mark.parametrize("shape", [[5, 24], [-2, 24], [-1, -1], [0, 0, 0], [1] * 70 + [6, 24]])
def test_bad_reshapes_are_errors(shape):
    with pytest.raises(TensorError, match="cannot be reshaped"):
        Network(state_of(RESHAPING))({"x": floats(6, WIDTH), "shape": np.array(shape)})
