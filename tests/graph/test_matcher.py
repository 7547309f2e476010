import numpy as np
import onnx.parser
import pytest

from sparse8.errors import FormatError
from sparse8.graph import Graph
from sparse8.graph.matcher import ANY, Pattern, alias, fuse, matches, op

SILU = Pattern(
    op("biased", "Add", "x", "bias"),
    alias("biased", "x"),
    op("gate", "Sigmoid", "biased"),
    op("y", "Mul", "biased", "gate"),
)


class Silu:
    def __init__(self, graph, match):
        self.inputs = [match.names["x"]]


def graph_of(nodes, outputs="float[] y", opset=17):
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    return Graph(
        onnx.parser.parse_model(f"{header} g (float[] x, float[] b) => ({outputs}) {{{nodes}}}")
    )


def operators(graph):
    return [node.operator for node in graph.nodes]


@pytest.mark.parametrize(
    ("nodes", "outputs", "left"),
    [
        ("a = Add(x, b) g = Sigmoid(a) y = Mul(g, a)", "y", ["sparse8.Silu"]),
        ("g = Sigmoid(x) y = Mul(x, g)", "y", ["sparse8.Silu"]),
        ("a = Add(x, b) g = Sigmoid(a) y = Mul(a, g)", "y a", ["Add", "sparse8.Silu"]),
        ("g = Sigmoid(x) y = Mul(x, g) z = Neg(g)", "y z", ["Sigmoid", "Mul", "Neg"]),
        ("g = Sigmoid(x) y = Mul(b, g)", "y", ["Sigmoid", "Mul"]),
    ],
)
def test_the_longest_match_that_nothing_else_reads_into_is_fused(nodes, outputs, left):
    graph = graph_of(nodes, ", ".join(f"float[] {name}" for name in outputs.split()))
    before = graph.to_model()
    fuse(graph, SILU, Silu)
    assert operators(graph) == left
    assert graph.to_model() == before


@pytest.mark.parametrize(
    ("settings", "fits"),
    [("", True), ("<alpha=0.2>", True), ("<alpha=0.0>", False), ("<x=0>", False)],
)
def test_an_attribute_that_is_not_named_must_have_its_default(settings, fits):
    graph = graph_of(f"y = HardSigmoid{settings}(x)")
    assert any(matches(Pattern(op("y", "HardSigmoid", "x")), graph, "y")) == fits
    assert any(matches(Pattern(op("y", "HardSigmoid", "x", alpha=ANY, x=ANY)), graph, "y"))


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("y = ReduceMean<axes=[-1]>(x)", 17),
        ("a = Constant<value_ints=[-1]>() y = ReduceMean(x, a)", 18),
    ],
)
def test_axes_are_an_attribute_or_an_input(nodes, opset):
    graph = graph_of(nodes, opset=opset)
    for axes in (-1,), (1,):
        pattern = Pattern(op("y", "ReduceMean", "x", axes=axes, keepdims=1))
        assert any(matches(pattern, graph, "y")) == (axes == (-1,))


def test_a_graph_is_sorted_and_has_its_constants_apart():
    graph = graph_of("y = Add(h, c) h = Neg(x) c = Constant<value_float=2.0>()")
    assert operators(graph) == ["Neg", "Add"]
    np.testing.assert_array_equal(graph.constants["c"], np.float32(2), strict=True)


@pytest.mark.parametrize(
    ("nodes", "message"), [("h = Neg(y) y = Neg(h)", "cycle"), ("y = Neg(x) y = Abs(x)", "twice")]
)
def test_what_is_no_dag_is_refused(nodes, message):
    with pytest.raises(FormatError, match=message):
        graph_of(nodes)
