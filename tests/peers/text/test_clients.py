"""Other people's clients, with only a URL and a model's name set."""

import json
import sys

import numpy as np
import pytest

from tests.deployed import run
from tests.text.models import texts
from tests.text.serving import MODELS
from tests.text.serving import text_server as text_server

TEXTS = texts(5)
VECTORS = MODELS["embed"].embed(TEXTS, normalize=True)
BEST = np.argsort(-MODELS["rerank"].rerank("plot", TEXTS))[:2].tolist()


@pytest.fixture
def url(text_server, monkeypatch):
    # These clients do not start without a key, which a server with none ignores.
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("CO_API_KEY", "unused")
    return text_server.url


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_openai(url):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1")
    answer = client.embeddings.create(model="embed", input=TEXTS)
    assert_close([each.embedding for each in answer.data], VECTORS)
    assert {model.id for model in client.models.list()} == set(MODELS)
    with pytest.raises(openai.NotFoundError) as refusal:
        client.embeddings.create(model="text-embedding-3-small", input=TEXTS)
    assert refusal.value.code == "unknown_model"


@pytest.mark.parametrize("kind", ["Client", "ClientV2"])
def test_cohere(url, kind):
    import cohere

    client = getattr(cohere, kind)(base_url=url)
    answer = client.rerank(model="rerank", query="plot", documents=TEXTS, top_n=2)
    assert [each.index for each in answer.results] == BEST
    with pytest.raises(cohere.BadRequestError) as refusal:
        client.rerank(model="embed", query="plot", documents=TEXTS)
    assert "is an embedder" in refusal.value.body["message"]


def test_langchain(url):
    from langchain_openai import OpenAIEmbeddings

    client = OpenAIEmbeddings(model="embed", base_url=f"{url}/v1", check_embedding_ctx_length=False)
    assert_close(client.embed_documents(TEXTS * 300), np.tile(VECTORS, (300, 1)))
    assert_close(client.embed_query(TEXTS[0]), VECTORS[0])


def test_llama_index(url):
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

    embedder = TextEmbeddingsInference(model_name="embed", base_url=url)
    assert_close(embedder.get_text_embedding_batch(TEXTS), VECTORS)
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in TEXTS]
    ranked = TextEmbeddingInference(base_url=url).postprocess_nodes(nodes, query_str="plot")
    assert [node.text for node in ranked[:2]] == [TEXTS[index] for index in BEST]


def test_haystack(url):
    from haystack import Document
    from haystack.components.embedders import OpenAIDocumentEmbedder
    from haystack_integrations.components.embedders.huggingface_api import (
        HuggingFaceAPITextEmbedder,
    )
    from haystack_integrations.components.rankers.huggingface_api import HuggingFaceTEIRanker

    documents = [Document(content=text) for text in TEXTS]
    embedded = OpenAIDocumentEmbedder(model="embed", api_base_url=f"{url}/v1").run(documents)
    assert_close([each.embedding for each in embedded["documents"]], VECTORS)
    assert embedded["meta"]["usage"]["total_tokens"] > 0

    vector = HuggingFaceAPITextEmbedder("text_embeddings_inference", {"url": url}).run(TEXTS[0])
    assert_close(vector["embedding"] / np.linalg.norm(vector["embedding"]), VECTORS[0])
    ranked = HuggingFaceTEIRanker(url=url).run("plot", documents, top_k=2)["documents"]
    assert [each.content for each in ranked] == [TEXTS[index] for index in BEST]


TRITON_CLIENT = """
import importlib, json, sys
import numpy as np

transport, address, columns = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
triton = importlib.import_module(f"tritonclient.{transport}")
inputs = [triton.InferInput(name, [3], "BYTES") for name in columns]
for tensor, column in zip(inputs, columns.values(), strict=True):
    tensor.set_data_from_numpy(np.array([text.encode() for text in column], object))
with triton.InferenceServerClient(address) as client:
    print(json.dumps(client.infer("rerank", inputs).as_numpy("logits").tolist()))
"""


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_tritonclient(text_server, transport):
    """In a process of its own, as KServe's client defines the same protobuf messages."""
    address = text_server.grpc if transport == "grpc" else text_server.url.removeprefix("http://")
    columns = {"text": ["plot"] * 3, "text_pair": ["Café 東京", "", "a film " * 99]}
    printed = run(sys.executable, "-c", TRITON_CLIENT, transport, address, json.dumps(columns))
    expected = MODELS["rerank"].rerank("plot", columns["text_pair"], raw_scores=True)
    assert_close(np.float32(json.loads(printed))[:, 0], expected)
