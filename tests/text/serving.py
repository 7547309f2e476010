"""A real server that holds one tiny text model of each task, named for the task."""

import pytest

import sparse8
from sparse8_service.registry.store import open_store
from tests.servers import running_server
from tests.text.models import text_state

PROMPTS = {"query": "query: "}
MODELS = {
    "embed": sparse8.TextModel(text_state("embed", prompts=PROMPTS)),
    # As MS MARCO's rerankers do, it gives logits.
    "rerank": sparse8.TextModel(text_state("rerank", activation="identity")),
    "classify": sparse8.TextModel(text_state("classify")),
    "tag": sparse8.TextModel(text_state("tag")),
}


@pytest.fixture(scope="session")
def text_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    for name, model in MODELS.items():  # each upload would start a process to try the model in
        open_store(str(folder)).publish(name, model.to_safetensors())
    with running_server("--store", folder, "--grpc-port=0", "--log-level=debug") as server:
        yield server
