"""Valid files in the less usual forms that tools write."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto

import sparse8
from sparse8 import Sparse8Error, formats
from tests.formats import graphs
from tests.formats.graphs import MICROSOFT, WIDTH, Builder, read
from tests.formats.test_onnx_networks import X, check, with_external_data

MASKS = {
    "ends, then starts": [5, 3, 1, 0],
    "an empty span": [2, 4, 3, 4],
    "one column": [[1], [0]],
    "one number": [[0]],
    "lengths": [5, 2],
    "lengths with offsets": [5, 3, 0, 5, 8, 0, 5, 8],
    "tokens": [[1, 1, 0, 1, 0], [0, 1, 1, 0, 0]],
    "queries by keys": np.tri(5) * np.ones((2, 1, 1)),
}


@pytest.mark.parametrize(("opset", "unidirectional"), [(11, 0), (21, 1)])
@pytest.mark.parametrize("name", MASKS)
def test_each_mask_that_qattention_takes(name, opset, unidirectional):
    g, mask = Builder(opset=opset), np.int32(MASKS[name])
    y = g.input(shape=["batch", "length", WIDTH])
    g.input("mask", [None] * mask.ndim, TensorProto.INT32)
    for _ in range(2):
        weights = g.weight((WIDTH, 24)), g.bias(24)
        y = g.Attention(
            y, *weights, "mask", num_heads=2, unidirectional=unidirectional, **MICROSOFT
        )
    model = graphs.quantized(g.model(y), "dynamic")
    network = check(model, {"x": X[:10].reshape(2, 5, WIDTH), "mask": mask})
    assert (len(network.layers), network.left_out) == (2, {})


@pytest.mark.parametrize("is_marked", [True, False])
def test_external_data_in_the_blobs_that_a_hugging_face_cache_shares(tmp_path, is_marked):
    feed, expected = with_external_data(tmp_path / "blobs/ab")
    if is_marked:
        (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1")
    (snapshot := tmp_path / "models--a--b/snapshots/main").mkdir(parents=True)
    (blobs := tmp_path / "models--a--b/blobs").mkdir()
    for name in "net.onnx", "data":
        (blobs / name).symlink_to(f"../../blobs/ab/{name}")
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    if is_marked:
        np.testing.assert_equal(list(sparse8.load(snapshot / "net.onnx")(feed).values()), expected)
    else:
        with pytest.raises(Sparse8Error, match="outside the model's folder"):
            sparse8.load(snapshot / "net.onnx")


def softmax_over_all_but_the_first(x):
    return np.exp(x) / np.exp(x).sum(axis=(1, 2), keepdims=True)


@pytest.mark.parametrize(
    ("opset", "body", "function"),
    [
        (13, "z = Tanh(a)", np.tanh),
        (11, "z = Relu(a)", lambda x: np.maximum(x, 0)),
        (13, "m = ReduceMean<axes=[1]>(a) z = Sub(a, m)", lambda x: x - x.mean(1, keepdims=True)),
        (11, "z = Softmax(a)", softmax_over_all_but_the_first),
    ],
)
def test_a_local_function_of_an_older_opset(opset, body, function):
    g, x = Builder(opset=21), X.reshape(8, 4, WIDTH)
    h = g.qdq_product(g.paired(g.input(shape=["n", 4, WIDTH]), 0.05, 128))
    (before,) = graphs.by_onnx_runtime(g.model(h), x)
    model = g.model(g.Neg(h))
    model.graph.node[-1].op_type, model.graph.node[-1].domain = "f", "local"
    model.opset_import.add(domain="local", version=1)
    header = f'<domain: "local", opset_import: ["": {opset}]>'
    model.functions.append(onnx.parser.parse_function(f"{header} f (a) => (z) {{ {body} }}"))
    definition = read(model, limits=formats.Limits(untrusted=True))
    np.testing.assert_allclose(graphs.by_sparse8(definition, x)[0], function(before), atol=1e-5)


@pytest.mark.parametrize("shape", [(WIDTH,), (4, WIDTH), (2, 4, WIDTH), (2, 2, 4, WIDTH)])
def test_a_chain_is_saved_with_the_rank_that_it_came_with(shape, tmp_path):
    g, x = Builder(), X.ravel()[: np.prod(shape)].reshape(shape)
    y = g.qdq_product(g.paired(g.input(shape=[*[None] * (len(shape) - 1), WIDTH]), 0.05, 128))
    onnx.save(g.model(y), tmp_path / "first.onnx")
    sparse8.save(sparse8.load(tmp_path / "first.onnx"), tmp_path / "stored.safetensors")
    chain = sparse8.load(tmp_path / "stored.safetensors")
    sparse8.save(chain, tmp_path / "again.onnx")
    onnx.checker.check_model(saved := onnx.load(tmp_path / "again.onnx"), full_check=True)
    assert isinstance(chain, sparse8.Model)
    np.testing.assert_allclose(
        graphs.by_onnx_runtime(saved, x)[0], chain(x), atol=1e-5, strict=True
    )
