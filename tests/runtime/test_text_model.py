import pickle

import numpy as np
import pytest

import sparse8
from sparse8.errors import Sparse8Error, StateError, TensorError
from sparse8.spec.metadata import Metadata
from tests.layers import assert_same
from tests.text.models import LABELS, MAX_TOKENS, settings_of, text_state, texts, wordpiece

PROMPTS = {"query": "query: ", "plain": ""}


def model_of(task="embed", **fields):
    return sparse8.TextModel(text_state(task, **fields))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)


def alone(model, *sample):
    """The output for the tokens of one sample, as a tensor call gives it."""
    tokens = wordpiece().encode(*sample)
    inputs = {
        "input_ids": [tokens.ids],
        "attention_mask": [tokens.attention_mask],
        "token_type_ids": [tokens.type_ids],
    }
    return next(iter(model(inputs).values()))[0]


def test_each_text_gets_the_vector_that_it_would_get_alone():
    model, many = model_of(), [*texts(200), ""]
    assert_same(model.embed(iter(many)), np.array([alone(model, text) for text in many]))


def test_prompts_and_the_default_prompt():
    model = model_of(prompts=PROMPTS, default_prompt_name="query")
    assert_same(model.embed(["a film"])[0], alone(model, "query: a film"))
    assert_same(model.embed(["a film"], "plain")[0], alone(model, "a film"))


def test_dimensions_cut_and_then_normalize():
    model = model_of()
    cut = model.embed(texts(5))[:, :7]
    expected = cut / np.linalg.norm(cut, axis=1, keepdims=True)
    np.testing.assert_allclose(model.embed(texts(5), dimensions=7), expected, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("activation", "function"),
    [("sigmoid", lambda x: 1 / (1 + np.exp(-x))), ("tanh", np.tanh), ("identity", lambda x: x)],
)
def test_a_reranker_scores_pairs_in_the_documents_order(activation, function):
    model, documents = model_of("rerank", activation=activation), texts(20)
    logits = np.array([alone(model, "good plot", each)[0] for each in documents])
    assert_same(model.rerank("good plot", documents, raw_scores=True), logits)
    found = model.rerank("good plot", documents)
    assert_close(found, function(logits))


def test_a_classifier_takes_texts_and_pairs():
    model = model_of("classify")
    powers = np.exp([alone(model, "a film"), alone(model, "a film", "dull")])
    found = model.classify(["a film", ("a film", "dull")])
    np.testing.assert_allclose(found, powers / powers.sum(1, keepdims=True), 1e-5, strict=True)
    assert model.labels == LABELS["classify"]


def test_a_tagger_gives_each_text_the_entities_that_it_would_get_alone():
    model, many = model_of("tag"), [*texts(30), ""]
    found = model.tag(many)
    assert found == [model.tag([text])[0] for text in many]
    assert {entity["label"] for each in found for entity in each} == {"WHO", "WHAT"}


def test_texts_are_not_padded_for_a_model_that_reads_padding():
    call = model_of(ignores_padding=False).tasks.embed(texts(50))
    assert all(inputs["attention_mask"].all() for inputs in call.inputs())
    assert len(call.batches) == 6


def test_samples_for_compressing_get_each_prompt_and_repeats_stay_repeats():
    ids = model_of(prompts=PROMPTS).tokens([f"a {text}" for text in texts(100)] * 2)["input_ids"]
    assert 60 < (ids[:, 1] == wordpiece().token_to_id("query")).sum() < 140
    assert_same(ids[:100], ids[100:])


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_the_settings_travel_in_the_file_and_in_pickles(tmp_path, suffix):
    model = model_of(prompts=PROMPTS)
    sparse8.save(model, tmp_path / f"m{suffix}")
    loaded = pickle.loads(pickle.dumps(sparse8.load(tmp_path / f"m{suffix}")))
    assert isinstance(loaded, sparse8.TextModel)
    assert isinstance(loaded, sparse8.Network)
    assert_same(loaded.embed(texts(3), "query"), model.embed(texts(3), "query"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it: it.embed("a film"), "texts is of type str; it must be a list"),
        (lambda it: it.embed([]), "texts is empty"),
        (lambda it: it.embed(["a", None]), r"texts\[1\] is of type NoneType"),
        (lambda it: it.embed(["a"], "odd"), "'odd' is unknown; .* are 'query', 'plain'"),
        (lambda it: it.embed(["a"], dimensions=0), "dimensions is 0"),
        (lambda it: it.embed(["a"], dimensions=25), "dimensions is 25"),
        (lambda it: it.embed(["a", "a " * 15], truncate=False), "text 1 has more than .* 16"),
        (lambda it: it.rerank("a", ["a"]), "is an embedder, so it cannot rerank"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(Sparse8Error, match=message):
        call(model_of(prompts=PROMPTS))


def test_a_tensor_call_is_no_longer_than_the_export_was_checked():
    model = model_of(max_positions=MAX_TOKENS + 4)
    alone(model, "a " * 18)
    with pytest.raises(TensorError, match="at most 20"):
        alone(model, "a " * 19)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (settings_of("classify", labels=("a", "b")), "does not fit a classifier with 2 labels"),
        (settings_of("tag"), "does not fit a tagger"),
        (settings_of("classify", max_tokens=2), "must be at least 3"),
    ],
)
def test_settings_that_do_not_fit_the_graph_are_refused(settings, message):
    with pytest.raises(StateError, match=message):
        sparse8.TextModel(text_state("classify").replace(metadata=Metadata(text=settings)))
