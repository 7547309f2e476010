"""What we write is standard ONNX, which ONNX Runtime runs and we load back as sparse."""

import numpy as np
import onnx
import pytest

from sparse8 import Sparse8Error, formats
from sparse8.formats import onnx as onnx_format
from sparse8.spec import LayerState
from tests.formats import graphs
from tests.formats.graphs import MICROSOFT, WIDTH, Builder, read
from tests.layers import PAIRS, random_input, random_state

X = graphs.samples()


def exported(definition, feed, tolerance=1e-5):
    """Checks the file, and gives what we read from it."""
    data = formats.write(definition, "onnx")
    model = onnx.load_from_string(data)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    expected, loaded = graphs.by_sparse8(definition, feed), formats.read(data, "onnx")
    for found in (
        graphs.by_onnx_runtime(data, feed),
        graphs.by_onnx_runtime(data, feed, optimized=True),
        graphs.by_sparse8(loaded, feed),
    ):
        for theirs, ours in zip(found, expected, strict=True):
            np.testing.assert_allclose(theirs, ours, atol=tolerance * abs(ours).max(), strict=True)
    return loaded


@pytest.mark.parametrize(
    "defaults",
    [
        {},
        PAIRS,
        {"dynamic": "row", "activation": "gelu"},
        {"dynamic_rule": "onnx", "activation": "relu"},
        {"dynamic": "row", "dynamic_rule": "onnx", "linear_min": -1.0, "output_max": 2.0},
    ],
)
@pytest.mark.parametrize("block", [(1, 4), (4, 1)])
def test_a_chain(block, defaults):
    fields = (random_state(32, 32, block, seed=seed, zero_points=True) for seed in (1, 2))
    chain = [LayerState.parse(each | defaults) for each in fields]
    loaded = exported(chain, random_input(6, 32, dtype=np.float32))
    for state, original in zip(loaded, chain, strict=True):
        assert (state.block, state.sparsity) == (block, original.sparsity)
        np.testing.assert_array_equal(state.to_dense(), original.to_dense())


@pytest.mark.parametrize("form", graphs.FORMS)
def test_a_network(form):
    model, feed = graphs.residual_mlp(form)
    network = read(model)
    loaded = exported(network, feed)
    assert (list(loaded.layers), loaded.left_out) == (list(network.layers), {})
    assert (loaded.inputs, loaded.outputs) == (network.inputs, network.outputs)


def test_a_network_keeps_its_pair_for_each_row():
    model, feed = graphs.residual_mlp()
    assert exported(read(model).replace(dynamic="row"), feed).dynamic == "row"


@pytest.mark.parametrize("form", graphs.FORMS)
def test_the_form_for_timing_is_as_onnx_runtimes_own_quantizer_writes(form):
    model, feed = graphs.residual_mlp(form)
    data = onnx_format.write(read(model).replace(dynamic="row"), exact=False)
    graph = onnx.load_from_string(data).graph
    weights = [each.data_type for each in graph.initializer if len(each.dims) == 2]
    assert weights == [onnx.TensorProto.INT8] * 3
    assert not {"ReduceMin", "Reciprocal"} & {node.op_type for node in graph.node}
    found, expected = graphs.by_onnx_runtime(data, feed), graphs.by_onnx_runtime(model, feed)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)


def around_a_layer(ending, opset=13):
    g = Builder(opset=opset)
    x = g.input()
    model = g.model(ending(g, g.Tanh(g.qdq_product(g.paired(x, 0.0517, 128))), x))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    return read(model)


@pytest.mark.parametrize("opset", [10, 13, 18])
@pytest.mark.parametrize(
    "ending",
    [
        lambda g, y, x: g.Gelu(y, **MICROSOFT),
        lambda g, y, x: g.BiasGelu(y, g.bias(), **MICROSOFT),
        lambda g, y, x: g.FastGelu(y, g.bias(), **MICROSOFT),
        lambda g, y, x: g.QuickGelu(y, alpha=1.5, **MICROSOFT),
        lambda g, y, x: g.FusedMatMul(y, g.weight(), alpha=0.3, **MICROSOFT),
        lambda g, y, x: g.SkipLayerNormalization(y, x, g.bias(), **MICROSOFT),
        lambda g, y, x: g.SkipLayerNormalization(y, x, g.bias(), g.bias(), g.bias(), **MICROSOFT),
    ],
)
def test_onnx_runtimes_fused_operators_become_standard_ones(ending, opset):
    assert len(exported(around_a_layer(ending, opset), X).layers) == 1


def test_a_layer_norm_from_before_it_was_standard():
    exported(around_a_layer(lambda g, y, x: g.LayerNormalization(y, g.bias(), g.bias())), X)


def test_an_operator_with_no_standard_form_is_named():
    network = around_a_layer(
        lambda g, y, x: g.FusedMatMul(y, g.weight((WIDTH, WIDTH)), transB=1, **MICROSOFT)
    )
    with pytest.raises(Sparse8Error, match=r"'FusedMatMul'.*save it as safetensors"):
        formats.write(network, "onnx")
