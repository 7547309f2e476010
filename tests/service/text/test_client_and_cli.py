"""They share the server of the routes' tests."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import sparse8
from sparse8_client import ClientError, ServerError
from tests.cli.conftest import cli as cli
from tests.client.conftest import connect as connect
from tests.layers import random_state
from tests.text.models import LABELS, texts
from tests.text.serving import MODELS

EMBEDDER, RERANKER, CLASSIFIER, TAGGER = MODELS.values()
TEXTS = texts(300)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)


def test_the_client_gives_what_the_library_gives(connect, text_server):
    client, few = connect(text_server.url), TEXTS[:9]
    assert_close(client.embed("embed", np.array(TEXTS)), EMBEDDER.embed(TEXTS))
    assert_close(client.embed("embed", few, "query", np.int8(4)), EMBEDDER.embed(few, "query", 4))
    assert_close(client.rerank("rerank", "plot", TEXTS), RERANKER.rerank("plot", TEXTS))
    mixed = ["bad", ("bad", "plot")]
    assert_close(client.classify("classify", mixed), CLASSIFIER.classify(mixed))
    assert_close(client.classify("classify", few[:2], True), CLASSIFIER.classify(few[:2], True))
    assert client.tag("tag", few, version=1) == TAGGER.tag(few)


def test_the_clients_refusals(connect, text_server):
    client = connect(text_server.url)
    with pytest.raises(ClientError, match="must be a list of strings"):
        client.embed("embed", "a film")
    with pytest.raises(ServerError, match="is empty"):
        client.embed("embed", [])
    with pytest.raises(ServerError, match="truncate is false"):
        client.tag("tag", ["a " * 99], truncate=False)


@pytest.fixture(params=["file", "served"])
def infer(request, cli, text_server):
    Path("lines.txt").write_text("\n".join(TEXTS))

    def infer(task, flags="", file="lines.txt"):
        sparse8.save(MODELS[task], "m.safetensors")
        model = "m.safetensors" if request.param == "file" else f"{task} --url {text_server.url}"
        return cli(f"infer {model} --text {file} {flags}")

    return infer


def test_infer_embeds_every_line_in_order(infer):
    assert infer("embed", "--prompt-name query -o out.npy").status == 0
    assert_close(np.load("out.npy"), EMBEDDER.embed(TEXTS, "query"))


def test_infer_reranks_pairs_or_texts_with_a_query(infer):
    Path("pairs.csv").write_text("q,d\nplot,bad\nplot,good\ncast,bad\n")
    found = infer("rerank", "--text-column q --text-column d --json", "pairs.csv").json["data"]
    expected = [*RERANKER.rerank("plot", ["bad", "good"]), *RERANKER.rerank("cast", ["bad"])]
    assert found == pytest.approx(expected, abs=1e-6)
    lines = infer("rerank", "--query plot").out.splitlines()
    scores = [float(line.split()[0]) for line in lines]
    assert scores == pytest.approx(RERANKER.rerank("plot", TEXTS), abs=1e-4)


def test_infer_classifies_with_the_labels_names(infer):
    scores = CLASSIFIER.classify(TEXTS)
    printed = [line.split()[0] for line in infer("classify").out.splitlines()]
    assert printed == [LABELS["classify"][index] for index in scores.argmax(1)]
    assert infer("classify", "-o out.csv").status == 0
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["bad", "'=fair", "good"]
    assert_close(np.float32(rows), scores)


def test_infer_tags(infer):
    assert infer("tag", "-o out.jsonl").status == infer("tag", "-o out.csv").status == 0
    expected = TAGGER.tag(TEXTS)
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == expected
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    spans = [(str(number), it["text"]) for number, each in enumerate(expected, 1) for it in each]
    assert [(row["sample"], row["text"]) for row in rows] == spans


def test_infer_refuses_what_would_have_no_effect(infer, cli):
    assert "--raw-scores has no effect" in infer("embed", "--raw-scores").error
    assert "cannot hold entities" in infer("tag", "-o out.npy").error
    assert "is also an input" in infer("embed", "-o lines.txt").error
    sparse8.save(sparse8.SparseLinear(random_state(4, 4)), "layer.json")
    assert "carries no tokenizer" in cli("infer layer.json --text lines.txt").error
    assert "either a data file" in cli("infer layer.json").err
