"""Finding the layers of graphs that are not chains."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import sparse8
from sparse8 import Sparse8Error, formats
from sparse8.formats import Limits
from tests.formats import graphs
from tests.formats.graphs import MICROSOFT, WIDTH, Builder, read

X = graphs.samples()
UPLOAD = Limits(untrusted=True)


def check(model, feed=X, tolerance=1e-5):
    """The network, which gives what ONNX Runtime gives for the file."""
    network = read(model)
    found, expected = graphs.by_sparse8(network, feed), graphs.by_onnx_runtime(model, feed)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, strict=True)
    return network


@pytest.mark.parametrize("form", graphs.FORMS)
def test_every_layer_of_a_residual_mlp_is_ours(form):
    network = check(*graphs.residual_mlp(form))
    assert (len(network.layers), network.left_out) == (3, {})


@pytest.mark.parametrize("form", graphs.FORMS)
def test_a_weight_that_two_products_share(form):
    g = Builder()
    weight = g.constant(g.weight())
    model = g.model(g.MatMul(g.Tanh(g.MatMul(g.input(), weight)), weight))
    network = check(graphs.quantized(model, form))
    # With static quantization each use has scales of its own, and so is a layer of its own.
    assert (len(network.layers), len(network.uses)) == (1 if form == "dynamic" else 2, 2)
    first, second = (network.layers[use.layer].to_dense() for use in network.uses)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("product", ["MatMul", "Gemm"])
def test_a_weight_that_is_transposed_in_the_graph(product):
    g = Builder()
    stored = g.int8_weight((5, WIDTH))
    weight = g.DequantizeLinear(stored, np.linspace(0.01, 0.02, 5), np.zeros(5, np.int8), axis=0)
    y = getattr(g, product)(g.paired(g.input(), 0.05, 128), g.Transpose(weight))
    (layer,) = check(g.model(g.Tanh(y))).layers.values()
    np.testing.assert_array_equal(layer.to_dense(), stored)


def test_an_embedding_that_is_the_last_weight_too():
    g = Builder()
    table = g.DequantizeLinear(g.int8_weight((20, WIDTH)), 0.01, np.int8(0))
    x = g.Gather(table, g.input("ids", ["rows"], TensorProto.INT64))
    model = g.model(g.Gemm(g.paired(x, 0.0071, 128), table, transB=1))
    assert len(check(model, np.arange(20)).layers) == 1


@pytest.mark.parametrize("block", [(1, 1), (1, 4), (4, 1), (4, 4), (8, 1), (1, 16)])
def test_the_block_is_inferred_from_the_zeros(block):
    g = Builder()
    kept = g.rng.random((64 // block[0], 64 // block[1])) < 0.3
    weight = g.weight((64, 64)) * np.kron(kept, np.ones(block)).T
    model = g.model(g.Tanh(g.MatMul(g.input(shape=["rows", 64]), weight)))
    (layer,) = read(graphs.quantized(model, "dynamic")).layers.values()
    assert layer.block == block
    assert layer.sparsity == pytest.approx(1 - kept.mean(), abs=0.01)


@pytest.mark.parametrize("opset", [12, 17, 21])
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", [None, [5, 2], [[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]]], ids=np.shape)
def test_the_layer_inside_a_fused_attention_is_ours(opset, unidirectional, mask):
    g = Builder(opset=opset)
    x = g.input(shape=["batch", 5, WIDTH])
    y = g.Attention(
        *(x, g.weight((WIDTH, 24)), g.bias(24), "" if mask is None else np.int32(mask)),
        name="attention",
        num_heads=2,
        unidirectional=unidirectional,
        **MICROSOFT,
    )
    model = graphs.quantized(g.model(y), "dynamic", per_channel=True)
    assert "QAttention" in [node.op_type for node in model.graph.node]
    network = check(model, X[:10].reshape(2, 5, WIDTH))
    assert (list(network.layers), network.left_out) == (["attention_quant"], {})


def with_external_data(folder):
    model, feed = graphs.residual_mlp()
    expected = graphs.by_sparse8(read(model), feed)
    folder.mkdir(parents=True)
    onnx.save(
        model, folder / "net.onnx", save_as_external_data=True, location="data", size_threshold=64
    )
    return feed, expected


def test_external_data_is_read_through_the_links_of_hugging_faces_cache(tmp_path):
    feed, expected = with_external_data(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots/main/onnx").mkdir(parents=True)
    for name in "net.onnx", "data":
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
    np.testing.assert_equal(list(sparse8.load(snapshot / "net.onnx")(feed).values()), expected)


def test_external_data_is_read_only_whole_and_from_beside_a_local_file(tmp_path):
    with_external_data(tmp_path / "model")
    path, data = tmp_path / "model/net.onnx", tmp_path / "model/data"
    with pytest.raises(Sparse8Error, match="external data, which is read only beside a local"):
        formats.read(path.read_bytes(), "onnx")
    moved = data.rename(tmp_path / "elsewhere")
    with pytest.raises(Sparse8Error, match="'data', which can't be read: No such file"):
        sparse8.load(path)
    data.symlink_to(moved)
    with pytest.raises(Sparse8Error, match="outside the model's folder"):
        sparse8.load(path)
    data.unlink()
    data.write_bytes(moved.read_bytes()[:-1])
    with pytest.raises(Sparse8Error, match="the tensor claims"):
        sparse8.load(path)


@pytest.mark.parametrize("format", ["onnx", "safetensors"])
@pytest.mark.parametrize("operator", ["Loop", "Scan", "Mystery"])
def test_an_upload_may_not_loop_or_have_an_unknown_domain(format, operator):
    g = Builder()
    y = g.qdq_product(g.paired(g.input(), 0.05, 128), "fc")
    body = helper.make_graph([], "body", [], [])
    settings = {"domain": "org.example"} if operator == "Mystery" else {"body": body}
    model = g.model(g.Tanh(y))
    model.graph.node[-1].CopyFrom(
        helper.make_node(operator, [y], model.graph.node[-1].output, **settings)
    )
    data = model.SerializeToString() if format == "onnx" else formats.write(read(model), format)
    with pytest.raises(Sparse8Error, match=f"'{operator}'.*an uploaded network may not"):
        formats.read(data, format, limits=UPLOAD)


def test_a_float_graph_points_to_compress():
    g = Builder()
    with pytest.raises(Sparse8Error, match="sparse8 compress"):
        read(g.model(g.Tanh(g.linear(g.input()))))
