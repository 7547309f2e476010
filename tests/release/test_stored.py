"""What the release stored opens, whole."""

import json
import pickle

import pytest
import safetensors

import sparse8
from sparse8.formats import qcir
from tests.release.harness import (
    ARRAYS,
    DEFAULTS,
    FIXTURES,
    assert_answers_as,
    assert_refused,
    assert_same,
    output_of,
)

each_model = pytest.mark.parametrize("name", ["layer", "bare", "gelu", "chain"])
each_format = pytest.mark.parametrize("extension", ["safetensors", "json", "qcir"])


def assert_is_the_layer(layer):
    state = layer.to_state()
    assert_same(layer.to_dense(), ARRAYS["weight"])
    assert_same(state["bias"], ARRAYS["bias"])
    assert_same(state["weight_scales"], ARRAYS["scales"])
    assert_same(state["weight_zero_points"], ARRAYS["zero_points"])
    assert {field: getattr(layer.defaults, field) for field in DEFAULTS} == DEFAULTS


def unpickled(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


@each_model
def test_a_pickle(name):
    model = unpickled(name)
    assert isinstance(model, sparse8.Model if name == "chain" else sparse8.SparseLinear)
    assert_answers_as(name, model)


def test_a_pickle_keeps_every_field():
    first, second = unpickled("chain").layers
    assert_is_the_layer(unpickled("layer"))
    assert_is_the_layer(first)
    assert_same(second.to_dense(), ARRAYS["second_weight"])
    assert second.block == (4, 1)


@each_model
@each_format
def test_a_file_and_a_new_copy_of_it(name, extension, tmp_path):
    model = sparse8.load(FIXTURES / f"{name}.{extension}")
    assert isinstance(model, sparse8.Model)
    assert_answers_as(name, model)
    sparse8.save(model, path=tmp_path / f"copy.{extension}")
    assert_answers_as(name, sparse8.load(path=str(tmp_path / f"copy.{extension}")))


@each_format
def test_a_file_keeps_every_field(extension):
    first, second = sparse8.load(FIXTURES / f"chain.{extension}").layers
    assert_is_the_layer(first)
    assert_same(second.to_dense(), ARRAYS["second_weight"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_json_of_one_state(encoding, tmp_path):
    path = tmp_path / "state.json"
    path.write_text((FIXTURES / "layer.json").read_text(), encoding)
    (layer,) = sparse8.load(path).layers
    assert_is_the_layer(layer)


def test_a_chain_is_still_written_as_version_1(tmp_path):
    sparse8.save(model=unpickled("chain"), path=tmp_path / "chain.safetensors")
    with safetensors.safe_open(tmp_path / "chain.safetensors", "numpy") as file:
        metadata = file.metadata()
        assert_same(file.get_tensor("layers.0.bias"), ARRAYS["bias"])
    assert metadata["sparse8.version"] == "1"
    assert metadata["sparse8.sha256"]
    assert [layer["out_features"] for layer in json.loads(metadata["sparse8.layers"])] == [13, 8]


@pytest.mark.parametrize("root", ["context", "graph", "binary_info"])
def test_qcir_tensors(root):
    encoding = qcir.Encoding("scale_offset", scales=(0.5,), offsets=(-3,))
    tensor = qcir.Tensor("w", (2,), "ufixed8", role="static", encoding=encoding, data=b"\x01\x02")
    assert qcir.read_tensors((FIXTURES / f"tensors_{root}.qcir").read_bytes()) == [tensor]
    assert qcir.read_tensors(qcir.write_tensors([tensor], root=root)) == [tensor]
    assert tensor.to_array().tolist() == [1, 2]
    assert (encoding.axis, encoding.bitwidth, encoding.definition) == (0, 0, "defined")


@pytest.mark.parametrize(
    ("model", "name"),
    [("ffn", "chain"), ("ffn/versions/3", "chain"), ("ffn/versions/2", "layer"), ("FfN", "bare")],
)
def test_the_store_serves_its_live_versions(served, model, name):
    assert_answers_as(name, lambda x, **parameters: output_of(served.infer(model, x, **parameters)))


@pytest.mark.parametrize("model", ["ffn/versions/1", "ffn/versions/4", "FFN"])
def test_the_store_serves_nothing_else(served, model):
    assert_refused(served.infer(model, ARRAYS["float32"]), 404, "unknown_model")


def test_a_tombstone_keeps_its_number_from_being_used_again(open_by_variables):
    answer = open_by_variables.upload("ffn", "gelu.json")
    assert (answer.status_code, answer.json()["version"]) == (201, "5")
    assert (open_by_variables.store / "models/ffn/5.safetensors").is_file()
