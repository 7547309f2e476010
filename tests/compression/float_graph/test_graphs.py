"""Reading and rewriting keep a graph's function, and gradients are those of that function."""

from dataclasses import replace

import numpy as np
import pytest

from sparse8.compression.calibration.objective import Objective
from sparse8.compression.float_graph.derivatives import RULES
from sparse8.compression.float_graph.executor import FloatExecutor, as_rows
from sparse8.compression.float_graph.from_onnx import find_layers, of_onnx
from sparse8.errors import FormatError
from tests.compression.models import Exact, encoder, matrix, model_of, normal, run, tokens

CONSTANTS = {
    "w": matrix(8, 8),
    "w2": matrix(8, 8, 1),
    "v": normal(8),
    "u": normal(8, seed=1),
    "positive": 1 + abs(normal(8)),
    "row": normal(1, 8),
    "whole": normal(4, 8),
    "tall": normal(8, 1),
    **{"two": 2.0, "tenth": 0.1, "first": [0], "second": [1], "last": [-1], "far": [99]},
    **{"step": [2], "picks": [1, 1, 3], "halves": [4, 4], "cube": [2, 2, 8], "wider": [3, 4, 8]},
}


def small(body, shape="n, 8", **more):
    text = f"small (float[{shape}] x) => (float[] y) {{ {body} }}"
    model = model_of(text, **CONSTANTS | more)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def rewritten(model, inputs):
    """Checks that the graph still gives the model's outputs."""
    graph = of_onnx(model)
    found = FloatExecutor(graph).run(graph.layers, inputs, graph.outputs)
    for name, exact in zip(graph.outputs, run(model, inputs), strict=True):
        np.testing.assert_allclose(found[name], exact, rtol=1e-3, atol=1e-4, strict=True)
    return graph


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = Gemm<alpha=2.0, beta=0.5, transB=1>(x, w, v)", []),
        ("y = Gemm(x, w, whole)", ["Add"]),
        ("t = Transpose(w) a = MatMul(x, t) b = Add(row, a) y = Relu(b)", []),
        ("a = MatMul(x, w) b = Sub(a, v) c = Div(b, positive) d = Mul(u, c) y = Identity(d)", []),
        ("a = MatMul(x, w) y = Sub(v, a)", ["Sub"]),
        ("a = MatMul(x, w) b = Relu(a) y = Add(b, v)", ["Add"]),
        ("a = MatMul(x, w) b = Relu(a) y = Add(a, b)", ["Relu", "Add"]),
        ("a = MatMul(x, w) y = com.microsoft.Gelu(a)", []),
        ("a = Gemm(x, w, v) y = BatchNormalization(a, u, v, v, positive)", []),
        (
            "a = Gemm(x, w) b = Relu(a) c = BatchNormalization(b, u, v, v, positive) "
            "y = Gemm(c, w2, u)",
            [],
        ),
        ("a = MatMul(x, w) y = MatMul(a, w)", []),
    ],
)
def test_layers_take_in_their_neighbours(body, left):
    graph = rewritten(small(body), {"x": normal(4, 8)})
    assert [node.op_type for node in graph.model.graph.node if not node.domain] == left


def test_a_batch_norm_over_tokens_is_not_folded():
    model = small("a = MatMul(x, w) y = BatchNormalization(a, u, v, v, positive)", "n, 8, 8")
    assert not rewritten(model, {"x": normal(2, 8, 8)}).layers["w"].folded


def test_a_layer_in_float64_is_taken():
    text = "wide (double[n, 8] x) => (double[n, 8] y) { y = MatMul(x, w) }"
    model = model_of(text, w=matrix(8, 8).astype(float).view(Exact))
    assert list(rewritten(model, {"x": normal(4, 8).astype(float)}).layers) == ["w"]


def test_a_classifiers_last_block_runs_on_one_token():
    inputs = tokens(5)
    graph = rewritten(encoder(), inputs)
    program = FloatExecutor(graph)
    tape = program.record(graph.layers, inputs, [])
    on_one = [name for name, site in program.sites.items() if tape[site.input].ndim == 2]
    assert on_one == ["out", "up", "down", "head"]
    assert program.sites["up"].activation == "gelu"


def test_a_graph_with_no_layer_is_refused():
    with pytest.raises(FormatError, match="no linear layer"):
        find_layers(small("y = MatMul(x, x)", "8, 8"))


BODIES = [
    *(f"y = {name}(a)" for name in ("Neg", "Abs", "Exp", "Erf", "Tanh", "Sigmoid", "Softmax")),
    *(f"y = {name}(a)" for name in ("Relu", "LeakyRelu", "LogSoftmax", "Transpose", "Dropout")),
    *(f"y = {name}(a)" for name in ("Identity", "Cast<to=1>", "Flatten<axis=0>", "ReduceSum")),
    *(f"b = Exp(a) y = {name}(b)" for name in ("Log", "Sqrt", "Reciprocal")),
    *(f"b = ReduceMean<axes=[1]>(a) y = {name}(a, b)" for name in ("Add", "Sub", "Mul", "Sum")),
    *(f"y = {name}(tenth, a)" for name in ("Max", "Min")),
    "b = ReduceL2<axes=[-1]>(a) y = Div(a, b)",
    "y = ReduceMax<axes=[0], keepdims=0>(a)",
    "y = ReduceSum<keepdims=0>(a, last)",
    "y = Pow(a, two)",
    "y = Clip(a, tenth)",
    "b = Greater(x, tenth) c = Neg(a) y = Where(b, a, c)",
    "b = Reshape(a, cube) c = Transpose<perm=[1, 2, 0]>(b) y = MatMul(b, c)",
    "y = MatMul(a, v)",
    "b = ReduceSum<keepdims=0>(a, first) c = Transpose(a) y = MatMul(b, c)",
    "b = ReduceSum<keepdims=0>(a, first) y = MatMul(a, b)",
    "b = Unsqueeze(a, first) c = Expand(b, wider) d = Squeeze(b, first) y = Mul(c, d)",
    "y = LayerNormalization(a, u, v)",
    "y = BatchNormalization(a, u, v, v, positive)",
    "y = Gather<axis=-1>(a, picks)",
    "y = Slice(a, second, far, last, step)",
    "b, c = Split<axis=1>(a, halves) y = Concat<axis=-1>(x, c, c)",
    "y = Gelu(a)",
]


def test_every_rule_is_tried():
    assert [name for name in RULES if not any(f"= {name}" in body for body in BODIES)] == []


def check_gradients(graph, inputs):
    """Against a difference of two runs, along a random change to each layer."""
    program, (name,) = FloatExecutor(graph), graph.outputs
    tape = program.record(graph.layers, inputs, [site.input for site in program.sites.values()])
    probe, slopes = normal(*tape[name].shape, seed=5), {}

    def visit(site, gradient):
        slopes[site.name] = as_rows(gradient).T @ as_rows(tape[site.input])

    program.backward(graph.layers, tape, {name: probe}, visit)
    for key, layer in graph.layers.items():
        change = 3e-4 * normal(*layer.weight.shape, seed=7)
        moved = (replace(layer, weight=layer.weight + it) for it in (change, -change))
        up, down = (program.run(graph.layers | {key: it}, inputs, [name])[name] for it in moved)
        expected = np.vdot(probe, up - down) / 2
        assert np.vdot(slopes[key], change) == pytest.approx(expected, rel=0.02, abs=3e-6)


@pytest.mark.parametrize("body", BODIES)
def test_the_gradient_through_each_operator(body):
    model = small(f"a = MatMul(x, w) {body}", opset=20 if "Gelu" in body else 17)
    check_gradients(find_layers(model), {"x": normal(4, 8)})


@pytest.mark.parametrize("ending", ["first", "tokens"])
def test_the_gradients_of_an_encoder(ending):
    check_gradients(of_onnx(encoder(ending)), tokens(3))


@pytest.mark.parametrize(
    ("body", "scores"),
    [
        ("y = Softmax(a)", ["a"]),
        ("b = Sin(a) y = MatMul(b, w2)", ["y", "a"]),
        ("b = Tanh(a) c = ArgMax(b) y = Cast<to=1>(c)", ["y", "b"]),
    ],
)
def test_what_has_no_gradient_is_kept_as_it_is(body, scores):
    graph = find_layers(small(f"a = MatMul(x, w) {body}"))
    assert Objective(FloatExecutor(graph), graph.layers, [{"x": normal(4, 8)}]).names == scores
