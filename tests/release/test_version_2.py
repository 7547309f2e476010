"""What release f24498c stored opens, whole. That release wrote `fixtures/version_2`:

- `network.safetensors`, by `sparse8 compress` of a small encoder, and its pickle;
- `store`, by `sparse8 serve`, with that file uploaded as `encoder`;
- the PyTorch modules of `tests/peers/test_saved_modules.py`;
- `arrays.npz`, which holds the inputs and that release's outputs.
"""

import pickle
import shutil

import numpy as np
import pytest

import sparse8
from sparse8_client import Client
from tests.release.harness import FIXTURES, serving

FOLDER = FIXTURES / "version_2"
ARRAYS = dict(np.load(FOLDER / "arrays.npz"))
INPUTS = {name: ARRAYS[f"input.{name}"] for name in ("input_ids", "attention_mask")}


def assert_answers_as_it_did(outputs):
    # The float operators between the layers may round differently on another CPU.
    np.testing.assert_allclose(outputs["logits"], ARRAYS["output.logits"], atol=0.02)


def from_file():
    return sparse8.load(FOLDER / "network.safetensors")


def from_pickle():
    return pickle.loads((FOLDER / "network.pickle").read_bytes())


@pytest.mark.parametrize("opened", [from_file, from_pickle])
def test_a_network_and_new_copies_of_it(opened, tmp_path):
    network = opened()
    sparse8.save(network, tmp_path / "copy.safetensors")
    copies = sparse8.load(tmp_path / "copy.safetensors"), pickle.loads(pickle.dumps(network))
    for each in network, *copies:
        assert isinstance(each, sparse8.Network)
        assert list(each.layers) == ["query", "key", "value", "out", "up", "down", "head"]
        assert (each.dynamic, each.card) == ("row", {})
        assert_answers_as_it_did(each(INPUTS))


def test_a_store_that_holds_a_network(tmp_path):
    store = shutil.copytree(FOLDER / "store", tmp_path / "version_2")
    with serving(tmp_path, {"--store": store}) as server, Client(server.url) as client:
        assert_answers_as_it_did(client.infer("encoder", INPUTS))
