import base64

import numpy as np
import pytest

from tests.text.models import LABELS, texts, wordpiece
from tests.text.serving import MODELS

EMBEDDER, RERANKER, CLASSIFIER, TAGGER = MODELS.values()
TEXTS = texts(9)
LONG = "good " * 40 + "dull"


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def assert_close(found, expected):
    np.testing.assert_allclose(np.float32(found), expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("prefix", ["", "/v2/models/embed", "/v2/models/embed/versions/1"])
def test_openai_embeddings(http, prefix):
    answer = post(http, f"{prefix}/v1/embeddings", model="embed", input=TEXTS, user="someone")
    vectors = [each.pop("embedding") for each in answer["data"]]
    assert_close(vectors, EMBEDDER.embed(TEXTS, normalize=True))
    tokens = sum(len(wordpiece().encode(text)) for text in TEXTS)
    assert answer == {
        "object": "list",
        "model": "embed",
        "data": [{"object": "embedding", "index": index} for index in range(9)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def test_openai_base64_and_dimensions(http):
    answer = post(http, "/v1/embeddings", input="a film", encoding_format="base64", dimensions=5)
    vector = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
    assert_close([vector], EMBEDDER.embed(["a film"], dimensions=5))


def test_tei_embed(http):
    many = texts(700)
    assert_close(post(http, "/embed", inputs=many), EMBEDDER.embed(many, normalize=True))
    options = {"normalize": False, "prompt_name": "query", "dimensions": None}
    assert_close(post(http, "/", inputs="a film", **options), EMBEDDER.embed(["query: a film"]))


def test_tei_rerank_gives_every_text_best_first(http):
    scores = RERANKER.rerank("plot", TEXTS)
    ranked = post(http, "/rerank", query="plot", texts=TEXTS, return_text=True, top_n=2)
    assert [each["index"] for each in ranked] == np.argsort(-scores).tolist()
    assert [each["text"] for each in ranked] == [TEXTS[each["index"]] for each in ranked]
    assert_close([each["score"] for each in ranked], np.sort(scores)[::-1])


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_cohere_rerank_scores_from_0_to_1(http, path):
    scores = 1 / (1 + np.exp(-RERANKER.rerank("plot", TEXTS, raw_scores=True)))
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    answer = post(http, path, query="plot", documents=documents, top_n=3, return_documents=True)
    assert answer["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(scores[index], abs=1e-6),
            "document": {"text": TEXTS[index]},
        }
        for index in np.argsort(-scores)[:3]
    ]


def test_predict_reads_two_strings_as_one_pair(http):
    def labelled(sample):
        scores = zip(LABELS["classify"], CLASSIFIER.classify([sample])[0], strict=True)
        ranked = sorted(scores, key=lambda each: -each[1])
        return [{"label": label, "score": pytest.approx(it, abs=1e-6)} for label, it in ranked]

    assert post(http, "/predict", inputs="bad") == labelled("bad")
    assert post(http, "/predict", inputs=["bad", "plot"]) == labelled(("bad", "plot"))
    batch = post(http, "/predict", inputs=[["bad"], ["bad", "plot"]])
    assert batch == [labelled("bad"), labelled(("bad", "plot"))]


def test_tag(http):
    assert post(http, "/tag", inputs=TEXTS) == TAGGER.tag(TEXTS)


def test_tokenize_counts_bytes_and_cuts_nothing(http):
    short, long = post(http, "/tokenize", model="embed", inputs=["Café films", LONG])
    assert [tuple(token.values()) for token in short] == [
        (2, "[CLS]", True, None, None),
        (24, "Café", False, 0, 5),
        (6, "film", False, 6, 10),
        (22, "s", False, 10, 11),
        (3, "[SEP]", True, None, None),
    ]
    assert [token["id"] for token in long] == wordpiece().encode(LONG).ids


def test_models_info_and_health(http):
    listed = {each["id"]: each["task"] for each in http.get("/v1/models").json()["data"]}
    assert listed == {task: task for task in MODELS}
    info = http.get("/v2/models/classify/info").json()
    assert info == http.get("/info", params={"model": "classify"}).json()
    assert (info["model_id"], info["max_input_length"]) == ("classify", 16)
    assert info["model_type"]["classifier"]["id2label"]["2"] == "good"
    statuses = [
        http.get(f"{it}/health").status_code for it in ("", "/v2/models/tag", "/v2/models/x")
    ]
    assert statuses == [200, 200, 404]


def test_long_texts_are_cut_and_counted(http):
    def counted():
        lines = http.get("/metrics").text.splitlines()
        ours = (it for it in lines if it.startswith("sparse8_truncated") and '"embed"' in it)
        return sum(float(line.split()[-1]) for line in ours)

    before = counted()
    body = {"inputs": [LONG, "fine", LONG * 30_000], "truncation_direction": "Left"}
    response = http.post("/embed", json=body)
    assert response.headers["x-truncated-texts"] == "2"
    assert response.headers["x-compute-tokens"] == "35"
    assert counted() == before + 2
    assert_close(response.json()[:1], EMBEDDER.embed(["good " * 13 + "dull"], normalize=True))


def test_bytes_inputs_give_the_networks_own_outputs(http):
    inputs = [
        {"name": "text", "datatype": "BYTES", "shape": [2], "data": ["plot", "plot"]},
        {"name": "text_pair", "datatype": "BYTES", "shape": [2, 1], "data": [["bad"], [LONG]]},
    ]
    response = http.post("/v2/models/rerank/infer", json={"inputs": inputs})
    (output,) = response.json()["outputs"]
    assert (output["name"], output["shape"]) == ("logits", [2, 1])
    assert_close(output["data"], RERANKER.rerank("plot", ["bad", LONG], raw_scores=True))


def test_every_example_in_the_docs_works(http):
    operations = http.get("/openapi.json").json()["paths"]
    examples = {
        path: methods["post"]["requestBody"]["content"]["application/json"]["example"]
        for path, methods in operations.items()
        if "text" in methods.get("post", {}).get("tags", ())
    }
    assert len(examples) == 8
    for path, example in examples.items():
        post(http, path, **example, model="embed" if path == "/tokenize" else None)
