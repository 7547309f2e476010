"""Each verdict of the proof is compared with what the graph really does."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from sparse8.errors import TensorError
from sparse8.graph import Graph, passes
from sparse8.graph.analysis.batching import Batching
from sparse8.onnx_runtime import Session

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{"zero": 0, "one": 1, "i0": [0], "i1": [1], "i2": [2], "last": [-1], "far": [2**62]},
    **{"nought": 0.0, "unit": 1.0, "low": -1e4, "mild": -3.0, "lowest": -1e30, "tiny": 1e-4},
    **{"rows": [-1, 4], "heads": [0, 0, 2, 2], "thirds": [3, -1, 4]},
    **{"w": RANDOM.normal(size=(4, 4)), "table": RANDOM.normal(size=(9, 4))},
}
SIZES = "shape = Shape(x); b = Gather(shape, zero); n = Gather(shape, one);"
MASK = "f = Cast<to=1>(mask); column = Unsqueeze(f, i2); row = Unsqueeze(f, i1);"
SCORES = MASK + "t = Transpose<perm=[0, 2, 1]>(x); p = MatMul(x, t);"
BIAS = SCORES + "off = Sub(unit, row); bias = Mul(off, low); s = Add(p, bias);"
MIX = "; a = Softmax(s); y = MatMul(a, x)"
# As transformers 5 builds its mask: flattened, and read back at computed places.
PLACES = (
    SIZES + "bs = Range(zero, b, one); ns = Range(zero, n, one); bc = Unsqueeze(bs, i1);"
    "nr = Unsqueeze(ns, i0); starts = Mul(bc, n); at = Add(nr, starts);"
    "flat = Reshape(mask, last); again = Gather(flat, at); f = Cast<to=1>(again);"
    "column = Unsqueeze(f, i2); z = Mul(x, column); y = ReduceSum(z, i1)"
)

MIXES_SAMPLES = [
    "m = ReduceMean<axes=[0]>(x); y = Sub(x, m)",
    "m = ReduceMax(x); y = Div(x, m)",
    "y = Softmax<axis=0>(x)",
    "y = CumSum(x, zero)",
    "y = LayerNormalization<axis=0>(x, unit)",
    "q, s, z = DynamicQuantizeLinear(x); y = DequantizeLinear(q, s, z)",
    "first = Gather(x, zero); y = Add(x, first)",
    "first = Slice(x, i0, i1, i0); y = Add(x, first)",
    "t = Transpose<perm=[1, 0, 2]>(x); s = Shape(x); y = Reshape(t, s)",
    "v = ReduceSum<keepdims=0>(x, i1); t = Transpose(v); p = MatMul(v, t); y = MatMul(p, v)",
    SIZES + "c = Cast<to=1>(b); y = Mul(x, c)",
    SIZES + "r = Range(zero, b, one); y = Gather(table, r)",
    PLACES.replace("Mul(bc, n)", "Mul(bc, one)"),
    "y = Concat<axis=0>(x, x)",
    "y = Reshape(x, thirds)",
    "y = Transpose<perm=[1, 0, 2]>(x)",
]
SEES_PADDING = [
    "y = ReduceMean<axes=[1]>(x)",
    "y = ReduceSum(x, i1)",
    "y = Gather<axis=1>(x, last)",
    "y = CumSum<reverse=1>(x, one)",
    "y = Slice(x, last, far, i1)",
    MASK + "z = Mul(x, column); y = ReduceMean<axes=[1]>(z)",
    MASK + "z = Mul(x, column); y = ReduceMax<axes=[1]>(z)",
    MASK + "z = Mul(x, column); e = Exp(z); y = ReduceSum(e, i1)",
    SIZES + "c = Cast<to=1>(n); y = Mul(x, c)",
    SCORES + "s = Identity(p)" + MIX,
    BIAS.replace("low", "mild") + MIX,
    BIAS.replace("unit, row", "unit, column") + MIX,
    BIAS.replace("s = Add", "u = Add") + "s = Mul(u, tiny)" + MIX,
]
#: With the mask's value at padding, and whether the output is without tokens or zero there.
IGNORES_PADDING = {
    BIAS + MIX: (0, False),
    BIAS.replace("Sub(unit, row)", "Identity(row)") + MIX: (1, False),
    SCORES + "c = Cast<to=9>(row); s = Where(c, p, lowest)" + MIX: (0, False),
    BIAS + MIX.replace("y =", "h =") + "; y = Gather<axis=1>(h, zero)": (0, True),
    BIAS + MIX.replace("y =", "h =") + "; y = Mul(h, column)": (0, True),
    MASK + "z = Mul(x, column); s = ReduceSum(z, i1); c = ReduceSum(column, i1);y = Div(s, c)": (
        0,
        True,
    ),
    MASK + "c = Cast<to=9>(column); z = Where(c, x, lowest); y = ReduceMax<axes=[1]>(z)": (0, True),
    PLACES: (0, True),
}
TOKEN_BY_TOKEN = [
    "r = Reshape(x, rows); h = Gemm(r, w); s = Shape(x); y = Reshape(h, s)",
    "t = Transpose<perm=[1, 0, 2]>(x); r = Reshape(t, rows); h = Tanh(r); s = Shape(t);"
    "u = Reshape(h, s); y = Transpose<perm=[1, 0, 2]>(u)",
    "h = Reshape(x, heads); y = Softmax(h)",
    "y = CumSum(x, one)",
    SIZES + "r = Range(zero, n, one); e = Gather(table, r); y = Add(x, e)",
    "s = Shape(x); n = Slice(s, i1, i2); e = Slice(table, i0, n, i0); y = Add(x, e)",
    "l, r = Split<axis=2>(x); y = Concat<axis=-1>(r, l)",
]


def analysed(nodes):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[b, n, 4] x, int64[b, n] mask) => '
        f"(float[] y) {{ {nodes.replace(';', ' ')} }}"
    )
    for name, value in CONSTANTS.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    graph = Graph(model)
    graph.detach()
    passes.simplify(graph)
    session = Session(model, optimize=False)
    return Batching(graph), lambda x, mask: session.run({"x": x, "mask": mask})[0]


X = RANDOM.normal(size=(3, 5, 4)).astype(np.float32) - 2
X[:, 2:] /= 2
LENGTHS = [2, 5, 3]
REAL = (np.arange(5) < np.array(LENGTHS)[:, None]).astype(np.int64)


def is_the_same_alone(run, mask, lengths):
    whole = run(X, mask)
    for at, length in enumerate(lengths):
        try:
            alone = run(X[at : at + 1, :length], mask[at : at + 1, :length])
        except TensorError:
            return False
        part = whole[at : at + 1][tuple(map(slice, alone.shape))]
        if part.shape != alone.shape or not np.allclose(part, alone, atol=1e-5):
            return False
    return True


@pytest.mark.parametrize("nodes", MIXES_SAMPLES)
def test_samples_that_affect_each_other(nodes):
    batching, run = analysed(nodes)
    assert not batching.is_independent(["y"])
    assert batching.padding is None
    assert not is_the_same_alone(run, REAL, [5] * 3)


@pytest.mark.parametrize("nodes", SEES_PADDING)
def test_padding_that_shows(nodes):
    batching, run = analysed(nodes)
    assert batching.is_independent(["y"])
    assert is_the_same_alone(run, REAL, [5] * 3)
    assert batching.padding is None
    assert batching.facts["y"].sees_padding
    assert not is_the_same_alone(run, REAL, LENGTHS)


@pytest.mark.parametrize("nodes", IGNORES_PADDING)
def test_padding_that_is_masked(nodes):
    (batching, run), (value, is_invisible) = analysed(nodes), IGNORES_PADDING[nodes]
    assert (batching.padding.mask, batching.padding.value) == ("mask", value)
    assert batching.padding.is_invisible(["y"]) == is_invisible
    assert is_the_same_alone(run, REAL ^ value, LENGTHS)


@pytest.mark.parametrize("nodes", TOKEN_BY_TOKEN)
def test_graphs_in_which_no_token_sees_a_later_one(nodes):
    batching, run = analysed(nodes)
    assert batching.is_independent(["y"])
    assert not batching.facts["y"].sees_padding
    assert is_the_same_alone(run, REAL, LENGTHS)


def test_the_inputs_of_a_call_must_agree():
    batching, _ = analysed(BIAS + MIX)
    assert batching.applies_to({"x": X, "mask": REAL})
    assert not batching.applies_to({"x": X, "mask": REAL[:1]})
    assert not batching.applies_to({"x": X, "mask": REAL[:, :1]})
