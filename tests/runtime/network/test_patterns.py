"""Each graph must keep its meaning, whether or not a kernel of ours takes it."""

import numpy as np
import pytest

from sparse8 import Network
from sparse8.errors import TensorError
from tests.runtime.network.graphs import WIDTH, checked_steps, floats, state_of, unfused

ATTENTION = """
g (float[b, h, n, 24] x, float[b, h, m, 24] memory, float[] bias, bool[] flags) => (OUTPUTS) {
    q = LAYER q (x)
    keys = LAYER k (memory)
    v = LAYER v (memory)
    k = Transpose<perm=[0, 1, 3, 2]>(keys)
    NODES
}"""
PRODUCT, ENDING = "p = MatMul(q, k);", "; w = Softmax(s); y = MatMul(w, v)"
CONSTANTS = {
    "third": 1 / 3,
    "one": [1.0],
    "zero": 0.0,
    "fill": -2.0,
    "never": -np.inf,
    "by_head": [[[1.0]], [[2.0]], [[3.0]]],
    "by_key": floats(3, 1, 11, seed=6),
    "last": [-1],
    "end": [2**62],
}
TAKEN = {
    "bare": "s = MatMul(q, k)" + ENDING,
    "divided": PRODUCT + "d = Div(p, third); s = Add(d, bias)" + ENDING,
    "operands exchanged": PRODUCT + "d = Mul(third, p); s = Add(bias, d)" + ENDING,
    "both scaled": "a = Mul(q, third); c = Div(k, fill); s = MatMul(a, c)" + ENDING,
    "scaled by the size": "z = Shape(q); e = Slice(z, last, end); f = Cast<to=1>(e); r = Sqrt(f);"
    "i = Div(one, r); t = Sqrt(i); a = Mul(q, t); c = Mul(k, t); s = MatMul(a, c)" + ENDING,
    "filled": PRODUCT + "s = Where(flags, fill, p)" + ENDING,
    "kept, then biased": PRODUCT + "f = Where(flags, p, fill); s = Add(f, bias)" + ENDING,
    "expanded mask": PRODUCT + "z = Shape(p); e = Expand(flags, z); c = Cast<to=9>(e);"
    "s = Where(c, fill, p)" + ENDING,
    "two biases": PRODUCT + "a = Add(p, bias); s = Add(by_key, a)" + ENDING,
    "guarded": PRODUCT + "s = Add(p, bias); w = Softmax<axis=3>(s); nan = IsNaN(w);"
    "safe = Where(nan, zero, w); y = MatMul(safe, v)",
}
LEFT = {
    "another axis": PRODUCT + "w = Softmax<axis=2>(p); y = MatMul(w, v)",
    "scaled after the mask": PRODUCT + "a = Add(p, bias); s = Mul(a, third)" + ENDING,
    "scaled by head": PRODUCT + "s = Mul(p, by_head)" + ENDING,
    "a reciprocal": PRODUCT + "a = Abs(p); c = Add(a, one); s = Div(one, c)" + ENDING,
    "filled from a tensor": PRODUCT + "s = Where(flags, bias, p)" + ENDING,
    "scores read again": "s = MatMul(q, k); w = Softmax(s); o = MatMul(w, v);"
    "top = ReduceMax(s); y = Add(o, top)",
    "three biases": PRODUCT + "a = Add(p, bias); c = Add(a, bias); s = Add(c, by_key)" + ENDING,
    "added to itself": PRODUCT + "s = Add(p, p)" + ENDING,
}


def attention(nodes, outputs="float[] y", opset=17, **constants):
    text = ATTENTION.replace("NODES", nodes.replace(";", "\n")).replace("OUTPUTS", outputs)
    return state_of(text, CONSTANTS | constants, opset=opset)


def operands(mask_shape=(2, 1, 19, 11)):
    return {
        "x": floats(2, 3, 19, WIDTH),
        "memory": floats(2, 3, 11, WIDTH, seed=1),
        "bias": floats(*mask_shape, seed=2),
        "flags": floats(*mask_shape, seed=3) > 0,
    }


@pytest.mark.parametrize("mask_shape", [(2, 1, 19, 11), (2, 1, 1, 11), (3, 19, 11), (11,)])
@pytest.mark.parametrize("name", TAKEN)
def test_attention_that_we_take(ran, name, mask_shape):
    assert checked_steps(attention(TAKEN[name]), operands(mask_shape))["attention"] == 1
    assert not ran


@pytest.mark.parametrize("name", LEFT)
def test_what_only_looks_like_attention(ran, name):
    checked_steps(attention(LEFT[name]), operands())
    assert "Softmax" in ran


def test_weights_that_are_an_output_stay(ran):
    checked_steps(attention(TAKEN["bare"], "float[] y, float[] w"), operands())
    assert "Softmax" in ran


@pytest.mark.parametrize("mask_shape", [(19, 1), (4, 2, 3, 19, 11)])
def test_masks_that_the_kernel_cannot_take(ran, mask_shape):
    checked_steps(attention(TAKEN["divided"]), operands(mask_shape))
    assert "Softmax" in ran


def test_a_mask_that_does_not_fit_is_an_error():
    with pytest.raises(TensorError, match="Add"):
        Network(attention(TAKEN["divided"]))(operands((19, 12)))


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("name", ["divided", "guarded"])
def test_a_query_that_may_see_nothing(name, lowest):
    inputs = operands()
    inputs["bias"][:, :, :, 5:] = inputs["bias"][1, :, 4] = lowest
    checked_steps(attention(TAKEN[name]), inputs)


def assert_as_onnx_runtime(state, inputs):
    ours, theirs = Network(state)(inputs)["y"], unfused(state)(inputs)["y"]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", ["divided", "both scaled", "kept, then biased", "two biases"])
@pytest.mark.parametrize(
    ("third", "fill", "masked"),
    [
        (-0.5, -1e9, -1e9),
        (0.0, 50.0, 80.0),
        (3.0, -np.inf, np.finfo(np.float32).min),
        (np.inf, np.finfo(np.float32).min, np.finfo(np.float32).min),
        (1.0, 0.0, np.inf),
        (1.0, np.nan, -np.inf),
    ],
)
def test_unusual_scales_and_masks(name, third, fill, masked):
    inputs = operands()
    inputs["bias"][0, :, :, 5:] = inputs["bias"][1, :, 4] = masked
    inputs["flags"][0, :, 2] = False
    assert_as_onnx_runtime(attention(TAKEN[name], third=float(third), fill=float(fill)), inputs)


def test_a_long_sequence(ran):
    inputs = operands((11,)) | {"x": floats(2, 3, 300, WIDTH)}
    checked_steps(attention(TAKEN["divided"]), inputs)
    assert not ran


ONE_NODE = {
    "Attention(q, keys, v)": True,
    "Attention<scale=0.1, is_causal=0, softcap=0.0>(q, keys, v, bias)": True,
    "Attention(q, keys, v, flags)": True,
    "Attention<is_causal=1>(q, keys, v)": False,
    "Attention<softcap=2.0>(q, keys, v, bias)": False,
}


@pytest.mark.parametrize("node", ONE_NODE)
def test_attention_as_one_node(ran, node):
    state, inputs = attention(f"y = {node}", opset=23), operands()
    inputs["flags"][..., 0] = True
    Network(state)(inputs)
    assert (not ran) == ONE_NODE[node]
    assert_as_onnx_runtime(state, inputs)
    inputs["flags"][1, :, 3], inputs["bias"][1, :, 3] = False, -np.inf
    assert_as_onnx_runtime(state, inputs)


NORM = """
g (float[b, n, 24] x, float[] other) => (OUTPUTS) {
    h = LAYER a (x)
    s = Add(h, other)
    NODES
}"""
SPELLED = (
    "m = ReduceMean<axes=[-1]>(s); d = Sub(s, m); p = Pow(d, two); v = ReduceMean<axes=[-1]>(p);"
    "e = Add(v, small); r = Sqrt(e); u = Div(d, r); g = Mul(gains, u); y = Add(g, shifts)"
)
RMS = (
    "c = Cast<to=1>(s); p = Pow(c, two); v = ReduceMean<axes=[-1]>(p); e = Add(v, small);"
    "r = Sqrt(e); i = Div(one, r); u = Mul(c, i); y = Mul(gains, u)"
)
NORMS = {
    RMS: True,
    RMS.replace("Div(one, r)", "Reciprocal(r)"): True,
    RMS.replace("Div(one, r)", "Div(two, r)"): False,
    RMS.replace("Mul(c, i)", "Mul(h, i)"): False,
    RMS.replace("[-1]", "[-1, 1]"): False,
    "y = LayerNormalization<epsilon=0.0>(s, gains, shifts)": True,
    "y = LayerNormalization<axis=1>(s, gains, shifts)": False,
    "y = LayerNormalization<epsilon=0.5>(s, gains, shifts)": True,
    "y = LayerNormalization<axis=2>(s, gains)": True,
    SPELLED: True,
    SPELLED.replace("Pow(d, two)", "Mul(d, d)"): True,
    SPELLED.replace("[-1]", "[1]"): False,
    SPELLED.replace("[-1]", "[1]", 1): False,
    SPELLED.replace("Sub(s, m)", "Sub(m, s)"): False,
    SPELLED.replace("two", "four"): False,
    SPELLED.replace("Div(d, r)", "Div(s, r)"): False,
    SPELLED.replace("Add(g, shifts)", "Add(g, d)"): False,
}


def norm(nodes, outputs="float[] y", opset=17):
    text = NORM.replace("NODES", nodes.replace(";", "\n")).replace("OUTPUTS", outputs)
    vectors = {"gains": floats(WIDTH, seed=4), "shifts": floats(WIDTH, seed=5)}
    return state_of(
        text, {"one": 1.0, "two": 2.0, "four": 4.0, "small": 0.25, **vectors}, opset=opset
    )


@pytest.mark.parametrize("outputs", ["float[] y", "float[] y, float[] s"])
@pytest.mark.parametrize("nodes", NORMS)
def test_layer_norms(ran, nodes, outputs):
    inputs = {"x": floats(2, 5, WIDTH), "other": floats(2, 5, WIDTH, seed=1)}
    checked_steps(norm(nodes, outputs), inputs)
    assert (not ran) == NORMS[nodes]


@pytest.mark.parametrize("epsilon", ["0.0", "1e-12", "-0.5", "100.0"])
@pytest.mark.parametrize("operator", ["LayerNormalization", "RMSNormalization"])
def test_unusual_epsilons_and_rows(ran, operator, epsilon):
    inputs = {"x": floats(2, 5, WIDTH), "other": floats(2, 5, WIDTH, seed=1)}
    inputs["other"][0] *= np.float32([[1e4], [1e-4], [0], [1], [np.nan]])
    state = norm(f"y = {operator}<epsilon={epsilon}>(s, gains)", opset=23)
    Network(state)(inputs)
    assert not ran
    assert_as_onnx_runtime(state, inputs)


def test_a_residual_that_is_broadcast(ran):
    checked_steps(norm(SPELLED), {"x": floats(2, 5, WIDTH), "other": floats(5, WIDTH, seed=1)})
    assert not ran
    with pytest.raises(TensorError, match="Add"):
        Network(norm(SPELLED))({"x": floats(2, 5, WIDTH), "other": floats(4, WIDTH)})
