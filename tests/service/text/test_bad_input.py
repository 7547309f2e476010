import pytest

import sparse8
from sparse8_client import Client
from tests.layers import random_state
from tests.servers import running_server
from tests.service.calls import connect
from tests.text.models import text_state
from tests.text.serving import MODELS

SECRET = "hunter2"


def text_input(name="text", data=(SECRET,), shape=(1,), datatype="BYTES"):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


INFER = "/v2/models/embed/infer"
REFUSALS = [
    ("/v1/embeddings", {"input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
    ("/v1/embeddings", {"input": [1] * 5000}, 400, "check_embedding_ctx_length=False"),
    ("/v1/embeddings", {"input": []}, 400, "input is empty"),
    ("/v1/embeddings", {"input": SECRET, "dimensions": 0}, 400, "dimensions is 0"),
    ("/v1/embeddings", {"input": SECRET, "encoding_format": "int8"}, 400, "'float' or 'base64'"),
    ("/v1/embeddings", {"input": SECRET, "model": "nothing"}, 404, "'nothing'"),
    ("/v1/embeddings", {"input": SECRET, "model": "intfloat/e5"}, 404, "'intfloat/e5'"),
    ("/v1/embeddings", {"input": SECRET, "model": "rerank"}, 400, "is a reranker"),
    ("/v2/models/embed/v1/embeddings", {"input": SECRET, "model": "nothing"}, 404, "'nothing'"),
    ("/v2/models/embed/embed", {"inputs": SECRET, "model": "tag"}, 400, "must be the same"),
    ("/v2/models/embed/versions/2/embed", {"inputs": SECRET}, 404, "version 2"),
    ("/embed", {"input": SECRET}, 400, "has no 'inputs'"),
    ("/embed", [SECRET], 400, "the body is a list"),
    ("/embed", {"inputs": {"text": SECRET}}, 400, "inputs is an object"),
    ("/embed", {"inputs": [SECRET, None]}, 400, "inputs[1] is null"),
    ("/embed", {"inputs": SECRET, "prompt_name": "odd"}, 400, "prompts are 'query'"),
    ("/embed", {"inputs": SECRET, "truncate": "no"}, 400, "truncate is a string"),
    ("/embed", {"inputs": SECRET, "truncation_direction": "up"}, 400, "'right' or 'left'"),
    ("/embed", {"inputs": f"{SECRET} " * 15, "truncate": False}, 400, "more than the model's 16"),
    ("/embed", {"inputs": [SECRET] * 4097}, 413, "max_texts allows at most 4096"),
    ("/embed", {"inputs": "é" * (2**22 + 1)}, 413, "max_text_bytes allows"),
    ("/rerank", {"query": SECRET}, 400, 'either "texts" or "documents"'),
    ("/rerank", {"query": [SECRET], "texts": ["a"]}, 400, "query is a list"),
    ("/rerank", {"query": "a", "texts": SECRET}, 400, "texts is a string"),
    ("/rerank", {"query": "a", "documents": [{"title": SECRET}]}, 400, "documents[0] is an object"),
    ("/rerank", {"query": "a", "documents": ["a"], "top_n": 0}, 400, "top_n is 0"),
    ("/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, 400, "rank_fields"),
    ("/rerank", {"query": " " * 2**15, "texts": ["a"] * 4096}, 413, "shorten the query"),
    ("/predict", {"inputs": [SECRET] * 3}, 400, "one text or one pair"),
    ("/predict", {"inputs": [["a"], []]}, 400, "inputs[1] is empty"),
    ("/tokenize", {"inputs": SECRET}, 400, "4 models for text"),
    (INFER, {"inputs": [text_input("words")]}, 400, "must be 'text' alone"),
    (INFER, {"inputs": [text_input(data=[SECRET] * 2, shape=[1, 2])]}, 400, "of shape [texts]"),
    (INFER, {"inputs": [text_input(), text_input("text_pair", ["a", "b"], [2])]}, 400, "same"),
    (INFER, {"inputs": [text_input(data=[SECRET, 1], shape=[2])]}, 400, "string"),
    (INFER, {"inputs": [text_input()], "parameters": {"dynamic": "row"}}, 400, "no effect"),
    (INFER, {"inputs": [text_input()], "outputs": [{"name": "odd"}]}, 400, "'odd' is unknown"),
]


@pytest.mark.parametrize(("path", "body", "status", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_names_its_cause_in_its_clients_shape(http, path, body, status, message):
    response = http.post(path, json=body)
    assert response.status_code == status, response.text
    answer = response.json()
    if path.endswith("/v1/embeddings"):
        assert message in answer["error"]["message"]
        assert answer["error"]["type"] == "invalid_request_error"
    else:
        assert message in answer["error"]
        if path != INFER:
            assert (answer["message"], answer["error_type"]) == (answer["error"], "Validation")
    assert SECRET not in response.text


def test_no_text_is_logged(http, text_server):
    assert http.post("/embed", json={"inputs": SECRET}).is_success
    broken = f'{{"inputs": "{SECRET}\\ud83d"}}'
    assert "not valid JSON" in http.post("/embed", content=broken).text
    assert http.post(INFER, content=broken).status_code == 400
    assert "not valid JSON" in text_server.output()
    assert SECRET not in text_server.output()


def test_a_request_that_names_no_model_needs_a_key_and_one_model_of_its_task(monkeypatch):
    monkeypatch.setenv("SPARSE8_API_KEY", key := "k" * 32)
    with (
        running_server(f"--api-key={key}") as server,
        connect(server, key) as http,
        connect(server) as stranger,
        Client(server.url) as client,
    ):

        def embed():
            return http.post("/embed", json={"inputs": "a film"})

        for path in ("/", "/embed", "/v1/embeddings"):
            assert stranger.post(path, json={"inputs": "a"}).status_code == 401
        assert stranger.get("/health").status_code == 200
        assert embed().status_code == 404
        client.upload("layer", random_state(4, 4))
        assert (
            "carries no tokenizer" in http.post("/v2/models/layer/tag", json={"inputs": "a"}).text
        )
        client.upload("first", MODELS["embed"])
        assert embed().headers["x-model-name"] == "first"
        assert "'first' (embed)" in http.post("/tag", json={"inputs": "a"}).json()["error"]
        client.upload("second", sparse8.TextModel(text_state(seed=1)))
        assert "'first', 'second'" in embed().json()["error"]
        client.delete("first")
        assert embed().headers["x-model-name"] == "second"
