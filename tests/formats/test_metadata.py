import pickle

import pytest
import safetensors

import sparse8
from sparse8 import formats
from sparse8.spec import ChainState, Metadata
from tests.formats.samples import CHAIN, FIXTURES

METADATA = Metadata(
    card={"source": "iris.onnx", "warnings": ["é\n"]},
    columns=("length", "width"),
    labels=("setosa", "virginica"),
    sparsity=0.75,
)
MODELS = {
    "chain": ChainState(CHAIN, METADATA),
    "layer": ChainState([CHAIN[0]], METADATA),
    "network": formats.read_file(FIXTURES / "version_2_network.safetensors").replace(
        metadata=METADATA
    ),
}


@pytest.mark.parametrize(
    ("kind", "format"),
    [(kind, format) for kind in MODELS for format in ("safetensors", "onnx")]
    + [("chain", "json"), ("layer", "json")],
)
def test_it_survives_a_file_a_pickle_and_a_second_file(kind, format, tmp_path):
    formats.write_file(MODELS[kind], path := tmp_path / f"model.{format}")
    sparse8.save(pickle.loads(pickle.dumps(sparse8.load(path))), path)
    model = sparse8.load(path)
    assert (model.metadata, model.card) == (METADATA, METADATA.card)
    assert model.to_state().sparsity == 0.75


def test_it_makes_a_file_version_3_and_is_under_the_checksum(tmp_path):
    formats.write_file(MODELS["chain"], path := tmp_path / "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["sparse8.version"] == "3"
    with pytest.raises(sparse8.Sparse8Error, match="checksum"):
        formats.read(path.read_bytes().replace(b"setosa", b"Setosa"), "safetensors")


def test_picked_layers_do_not_take_the_whole_models_card():
    data = formats.write(MODELS["chain"], "safetensors")
    assert not formats.read(data, "safetensors", ["1"]).metadata


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"card": {"warnings": [1]}}, "list of strings"),
        ({"card": {"source": "x" * 2**18}}, "at most 262,144"),
        ({"sparsity": 2}, "metadata.sparsity"),
        ({"colour": 1}, "metadata.colour"),
    ],
)
def test_bad_metadata_is_refused(fields, cause):
    with pytest.raises(sparse8.Sparse8Error, match=cause):
        Metadata.parse(fields)
