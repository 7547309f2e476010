"""Models from the hub, against their own libraries.

Compressing them all takes about ten minutes, so that waits for ALL_MODELS=1.
"""

import os
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import sparse8
from sparse8.text.tokenizer import TextTokenizer
from sparse8.torch.huggingface import HuggingFaceModel

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAGGER = "dslim/bert-base-NER"
slow = pytest.mark.skipif(not os.environ.get("ALL_MODELS"), reason="set ALL_MODELS=1")

PEOPLE = ["Ada Lovelace", "Gabriel García Márquez", "Marie Curie", "The manager", "Nobody"]
DEEDS = ["loved the food in", "was bored by", "wrote to the United Nations from", "hated leaving"]
PLACES = ["Paris", "São Paulo", "New York", "the old hotel", "Zürich", "Kenya"]
ODD = [
    "東京は日本の首都です。",
    "서울 Привет مرحبا",
    "🙂👩‍👩‍👧🇵🇹",
    "[SEP] [CLS][MASK]",
    "<s></s> <mask>",
]
ODD += [
    "e\u0301 ﬁ \uff21 İß",
    " \t\n  ",
    "\0\u200b\ufeff",
    "x" * 300,
    "https://a.b/c?d=1",
    "東京" * 400,
]


def sentences(count, seed):
    pick = random.Random(seed).choice
    return [f"{pick(PEOPLE)} {pick(DEEDS)} {pick(PLACES)}." for _ in range(count)]


@cache
def hard_texts():
    """One in ten is too long for any of the models."""
    draw, pieces = random.Random(0), ODD + sentences(30, 0)
    lengths = (draw.randrange(80, 130) if at % 10 == 9 else draw.randrange(4) for at in range(500))
    return [draw.choice([" ", ""]).join(draw.choices(pieces, k=length)) for length in lengths]


@pytest.mark.parametrize("name", [*EMBEDDERS, RERANKER, CLASSIFIER, TAGGER])
def test_token_ids_equal_the_references(name):
    settings, texts = HuggingFaceModel(name).settings, hard_texts()
    # Some pairs have two long texts.
    columns = [texts, texts[10:250] + texts[:10] + texts[249::-1]] if name == RERANKER else [texts]
    lengths = dict(zip(EMBEDDERS, [256, 384, 512, 128], strict=True))
    expected = transformers.AutoTokenizer.from_pretrained(name)(
        *columns, truncation=True, max_length=lengths.get(name, 512), return_token_type_ids=True
    )
    found = TextTokenizer(settings).encode(list(zip(*columns, strict=True)))
    assert [list(tokens.ids) for tokens in found] == expected["input_ids"]
    assert [list(tokens.type_ids) for tokens in found] == expected["token_type_ids"]
    assert sum(tokens.is_truncated for tokens in found) >= 50


@pytest.fixture
def quantized(cli):
    def compress(name):
        lines = sentences(150, 1)
        if name == RERANKER:
            lines = map("\t".join, zip(sentences(150, 2), lines, strict=True))
        Path("lines.txt").write_text("\n".join(lines))
        result = cli(f"compress {name} --text lines.txt --sparsity 0 -o m.safetensors")
        assert result.status == 0, result.err
        return sparse8.load("m.safetensors")

    return compress


def new_texts():
    return list(dict.fromkeys(sentences(30, 3) + hard_texts()[:20]))


@slow
@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings(quantized, name):
    reference = SentenceTransformer(name)
    expected = reference.encode(new_texts(), batch_size=4)

    def errors_of(found):
        return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)

    errors = errors_of(quantized(name).embed(new_texts()))
    print(f"{name}: relative error {errors.mean():.4f} on average, {errors.max():.4f} at most")
    assert errors.mean() < 0.1
    assert errors.max() < 0.2


@slow
def test_rerank_scores(quantized):
    query = "Who was bored in Paris?"
    expected = CrossEncoder(RERANKER).predict([(query, text) for text in new_texts()], batch_size=4)
    errors = abs(quantized(RERANKER).rerank(query, new_texts()) - expected)
    print(f"logits over a range of {np.ptp(expected):.1f} differ by {errors.max():.3f} at most")
    assert errors.max() < 0.03 * np.ptp(expected)


@slow
def test_class_scores(quantized):
    pipeline = transformers.pipeline("text-classification", CLASSIFIER, top_k=None, truncation=True)
    model = quantized(CLASSIFIER)
    by_label = [{it["label"]: it["score"] for it in scores} for scores in pipeline(new_texts())]
    expected = [[scores[label] for label in model.labels] for scores in by_label]
    errors = abs(model.classify(new_texts()) - expected)
    print(f"scores differ by {errors.mean():.4f} on average, {errors.max():.4f} at most")
    assert errors.mean() < 0.01
    assert errors.max() < 0.1


@slow
def test_entities(quantized):
    pipeline = transformers.pipeline("ner", TAGGER, aggregation_strategy="first")
    texts = sentences(100, 3)

    def spans(answers, key):
        return {
            (at, it[key], it["start"], it["end"]) for at, each in enumerate(answers) for it in each
        }

    found, expected = (
        spans(quantized(TAGGER).tag(texts), "label"),
        spans(pipeline(texts), "entity_group"),
    )
    print(f"{len(found & expected)} of {len(found | expected)} entities are the same")
    assert len(found & expected) >= 0.98 * len(found | expected)
