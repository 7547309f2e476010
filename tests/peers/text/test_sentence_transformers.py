"""Models that sentence-transformers itself has saved give what it gives."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from sparse8.errors import FormatError
from sparse8.torch.huggingface import HuggingFaceModel
from tests.peers.text.tiny import bert_tokenizer, relative, saved, texts

NOISE = 0.04
NEW = [*texts(12, seed=7), "very good " * 60]
PROMPTS = {"query": "query : very very dull ", "passage": "passage : "}


def embedder(*tail, architecture="BertModel", tokenizer=None, sizes=(), **options):
    saved("encoder", architecture, tokenizer, **dict(sizes))
    model = SentenceTransformer(modules=[modules.Transformer("encoder"), *tail], **options)
    model.save("m", create_model_card=False)
    return SentenceTransformer("m")


def test_every_pooling_and_head_with_the_prompt_left_out(compressed):
    modes = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
    pooling = modules.Pooling(32, modes, include_prompt=False)
    theirs = embedder(pooling, prompts=PROMPTS, default_prompt_name="query")
    ours = compressed()
    for name in (None, "passage", "document"):
        found, expected = ours.embed(NEW, name), theirs.encode(NEW, prompt_name=name)
        for pooled in zip(np.split(found, 6, 1), np.split(expected, 6, 1), strict=True):
            assert relative(*pooled) < NOISE
    as_tensors = ours(dict(theirs.tokenizer(NEW[:5], padding=True, return_tensors="np")))
    assert relative(as_tensors["sentence_embedding"], theirs.encode(NEW[:5], prompt="")) < NOISE


def test_a_head_truncate_dim_a_length_and_added_prompts(compressed):
    head = modules.Dense(32, 24, use_residual=True), modules.LayerNorm(24), modules.Normalize()
    theirs = embedder(modules.Pooling(32), *head, truncate_dim=10)
    theirs.max_seq_length = 12
    theirs.save("m", create_model_card=False)
    ours = compressed("--prompt 'extra=bad : '")
    assert (ours.outputs[0].shape, ours.max_tokens) == ((None, 10), 12)
    assert relative(ours.embed(NEW), theirs.encode(NEW)) < NOISE
    assert relative(ours.embed(NEW, "extra"), theirs.encode(NEW, prompt="bad : ")) < NOISE


@pytest.mark.parametrize("side", ["left", "right"])
def test_first_token_pooling_reads_no_padding_on_the_left(compressed, side):
    tokenizer = bert_tokenizer(padding_side=side)
    theirs = embedder(modules.Pooling(32, "cls"), architecture="RobertaModel", tokenizer=tokenizer)
    ours, expected = compressed(), theirs.encode(NEW[:-1], batch_size=1)
    inputs = tokenizer(NEW[:-1], padding=True, padding_side="left", return_tensors="np")
    assert relative(ours(dict(inputs))["sentence_embedding"], expected) < NOISE
    assert relative(ours.embed(NEW[:-1]), expected) < NOISE


@pytest.mark.parametrize(
    ("architecture", "sizes", "mode"),
    [
        ("T5Model", {"d_kv": 16, "d_ff": 64}, "mean"),
        ("Qwen3ForCausalLM", {"num_key_value_heads": 2, "head_dim": 16}, "lasttoken"),
    ],
)
def test_embedders_from_generators(compressed, architecture, sizes, mode):
    names = ["input_ids", "attention_mask"]
    tokenizer = bert_tokenizer(model_max_length=40, model_input_names=names)
    pooling = modules.Pooling(32, mode)
    theirs = embedder(pooling, architecture=architecture, tokenizer=tokenizer, sizes=sizes)
    assert relative(compressed().embed(NEW), theirs.encode(NEW)) < NOISE


def test_the_settings_of_early_releases(cli):
    tokenizer = bert_tokenizer(do_lower_case=False)
    embedder(modules.Pooling(32), tokenizer=tokenizer)
    settings = {"max_seq_length": 9, "do_lower_case": True}
    Path("m/sentence_bert_config.json").write_text(json.dumps(settings))
    shouted = [text.upper() for text in NEW]
    expected = SentenceTransformer("m").preprocess(shouted)["input_ids"]
    assert 0 not in expected
    np.testing.assert_array_equal(HuggingFaceModel("m").tokens(shouted)["input_ids"], expected)


def test_a_cross_encoder_keeps_its_activation_and_its_prompt(compressed):
    saved("encoder", "BertForSequenceClassification", num_labels=1, initializer_range=0.25)
    options = {"activation_fn": torch.nn.Tanh(), "prompts": PROMPTS, "default_prompt_name": "query"}
    CrossEncoder("encoder", **options).save("m", create_model_card=False)
    expected = CrossEncoder("m").predict([("good plot", text) for text in NEW])
    assert relative(compressed(pairs=True).rerank("good plot", NEW), expected) < NOISE


def test_a_cross_encoder_built_from_modules(compressed):
    saved("encoder", "BertModel")
    scores = modules.Dense(32, 1, activation_function=None, module_output_name="scores")
    parts = (
        modules.Transformer("encoder"),
        modules.Pooling(32, "cls"),
        modules.Dense(32, 32),
        scores,
    )
    CrossEncoder(modules=list(parts)).save("m", create_model_card=False)
    expected = CrossEncoder("m").predict([("good plot", text) for text in NEW])
    np.testing.assert_allclose(compressed(pairs=True).rerank("good plot", NEW), expected, atol=2e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"id2label": {0: "no", 1: "maybe", 2: "yes"}},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 1, "problem_type": "regression"},
    ],
)
def test_a_classifier_gives_the_scores_of_transformers_pipeline(compressed, settings):
    model, tokenizer = saved("m", "BertForSequenceClassification", **settings)
    ours = compressed()
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
    by_label = [{it["label"]: it["score"] for it in scores} for scores in pipeline(NEW[:-1])]
    expected = [[scores[label] for label in ours.labels] for scores in by_label]
    np.testing.assert_allclose(ours.classify(NEW[:-1]), expected, atol=0.03)


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"config_kwargs": {"is_causal": False}}, "'is_causal'"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling 'median'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "odd"}, "'odd'"),
    ],
)
def test_settings_that_would_change_the_answers_are_refused(cli, file, fields, message):
    embedder(modules.Pooling(32))
    path = Path("m", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(ValueError, match=message):
        HuggingFaceModel("m")


def test_a_module_cannot_name_a_file_outside_its_repository(cli):
    embedder(modules.Pooling(32))
    listed = json.loads(Path("m/modules.json").read_text())
    listed[1]["path"] = "../encoder"
    Path("m/modules.json").write_text(json.dumps(listed))
    with pytest.raises(FormatError, match="outside"):
        HuggingFaceModel("m")
