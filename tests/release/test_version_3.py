"""What release 0.2.0 stored opens, whole. That release wrote `fixtures/version_3`:

- `cascade.safetensors`, by `sparse8 compress` of a small classifier, with resized heads and a card;
- `embedder.pickle`, a text model, and `store`, by `sparse8 serve`, with it uploaded as `embedder`;
- a PyTorch module of `tests/peers/test_saved_modules.py`;
- `arrays.npz`, which holds the inputs and that release's outputs. Half are close calls.
"""

import pickle
import shutil

import numpy as np

import sparse8
from sparse8_client import Client
from tests.release.harness import FIXTURES, serving

FOLDER = FIXTURES / "version_3"
ARRAYS = dict(np.load(FOLDER / "arrays.npz"))
TEXTS = ARRAYS["texts"].tolist()


def test_a_cascade_and_its_card():
    network = sparse8.load(FOLDER / "cascade.safetensors")
    inputs = {spec.name: ARRAYS[f"input.{spec.name}"] for spec in network.inputs}
    # The float operators between the layers may round differently on another CPU.
    np.testing.assert_allclose(network(inputs)["logits"], ARRAYS["output.logits"], atol=0.03)
    assert network.card["options"] == {"min_agreement": 0.975, "target": "avx2"}
    assert "onnxruntime" not in {step.kind for step in network.profile(inputs)}


def test_a_pickled_text_model():
    model = pickle.loads((FOLDER / "embedder.pickle").read_bytes())
    np.testing.assert_allclose(model.embed(TEXTS), ARRAYS["embeddings"], atol=1e-3)


def test_a_store_that_holds_a_text_model(tmp_path):
    store = shutil.copytree(FOLDER / "store", tmp_path / "version_3")
    with serving(tmp_path, {"--store": store}) as server, Client(server.url) as client:
        np.testing.assert_allclose(client.embed("embedder", TEXTS), ARRAYS["embeddings"], atol=1e-3)
