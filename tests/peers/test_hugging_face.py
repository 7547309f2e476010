"""Tiny models of each kind, saved as Hugging Face saves them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import sparse8
import sparse8.torch
from tests.cli.conftest import cli  # noqa: F401
from tests.compression.models import relative
from tests.examples.running import EXAMPLES

WORDS = "the a film plot cast was is very not good bad long dull fine and but".split()  # noqa: SIM905
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 21}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 40, "initializer_range": 0.15}


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(3, 14))) for _ in range(count)]


@pytest.fixture(autouse=True)
def lines(cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr("sparse8.compression.evaluate.baselines.SECONDS_A_TIMING", 0.01)
    Path("lines.txt").write_text("\n".join([*texts(150), "very " * 100]))
    with torch.no_grad():
        yield


@pytest.fixture
def compress(cli):  # noqa: F811
    return lambda sparsity=0: cli(
        f"compress m --text lines.txt --sparsity {sparsity} -o m.safetensors --json"
    )


def refusal(result):
    """The error, which follows the lines of progress."""
    assert (result.status, result.out) == (1, "")
    return result.err.splitlines()[-1]


def saved(architecture, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**SIZES | settings)).eval()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    transformers.logging.disable_progress_bar()
    model.save_pretrained("m")
    tokenizer.save_pretrained("m")
    return model, tokenizer


def answers(inputs):
    network = sparse8.load("m.safetensors")
    return network({spec.name: inputs[spec.name].numpy() for spec in network.inputs})


@pytest.mark.parametrize(
    ("architecture", "settings", "sparsity"),
    [
        ("BertForSequenceClassification", {}, 0.3),
        ("BertForTokenClassification", {"num_labels": 5}, 0.3),
        ("RobertaForSequenceClassification", {"pad_token_id": 0}, 0),
    ],
)
def test_classifiers_and_taggers(compress, architecture, settings, sparsity):
    model, tokenizer = saved(architecture, **settings)
    report = compress(sparsity).json
    assert report["agreement"] > 0.8
    assert (report["other_text"] or {}).get("samples") == (300 if sparsity else None)
    inputs = tokenizer(texts(30, seed=1), padding=True, return_tensors="pt")
    exact = model(**inputs).logits
    if exact.ndim == 3:
        exact *= inputs["attention_mask"][..., None]  # padded places are zeros
    assert relative(answers(inputs)["logits"], exact.numpy()) < 0.05 + sparsity


def test_a_cross_encoder_takes_pairs(compress):
    model, tokenizer = saved("BertForSequenceClassification", num_labels=1)
    Path("lines.txt").write_text(
        "\n".join(map("\t".join, zip(texts(100), texts(100, 2), strict=True)))
    )
    report = compress().json
    assert (report["measure"], report["among"]) == ("same_top_documents", 100)
    assert report["agreement"] > 0.9
    inputs = tokenizer(texts(9, 3), texts(9, 4), padding=True, return_tensors="pt")
    assert relative(answers(inputs)["logits"], model(**inputs).logits.numpy()) < 0.05


def add_modules(*modules):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, settings in modules:
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        Path("m", kind).mkdir()
        Path("m", kind, "config.json").write_text(json.dumps(settings))
    Path("m/modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "include_prompt": True}, lambda x: x.mean(0)),
        ({"pooling_mode": "cls"}, lambda x: x[0]),
        ({"pooling_mode_max_tokens": True}, lambda x: x.amax(0)),
    ],
)
def test_a_sentence_transformer_keeps_its_pooling(compress, settings, pool):
    model, tokenizer = saved("BertModel", num_hidden_layers=1)
    dense = {"in_features": 32, "out_features": 24, "activation_function": "torch.nn.Tanh"}
    add_modules(("Pooling", settings), ("Dense", dense), ("Normalize", {}))
    weight = torch.randn(24, 32) / 6
    save_file({"linear.weight": weight}, "m/Dense/model.safetensors")
    assert compress().json["agreement"] > 0.9
    new = texts(6, seed=1)
    found = answers(tokenizer(new, padding=True, return_tensors="pt"))["sentence_embedding"]
    for text, vector in zip(new, found, strict=True):
        exact = (weight @ pool(model(**tokenizer(text, return_tensors="pt"))[0][0])).tanh()
        assert relative(vector, (exact / exact.norm()).numpy()) < 0.05


def test_a_repositorys_code_never_runs(compress):
    saved("BertModel")
    Path("m/own.py").write_text("open('ran', 'w')")
    settings = json.loads(Path("m/config.json").read_text())
    settings |= {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    Path("m/config.json").write_text(json.dumps(settings))
    assert "code of its own" in refusal(compress())
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("architecture", "spoil", "message"),
    [
        ("BertForMaskedLM", lambda: None, "'BertForMaskedLM' is not supported"),
        ("BertModel", lambda: add_modules(("LSTM", {})), "models.LSTM' is not supported"),
        ("BertModel", lambda: add_modules(("Pooling", {"pooling_mode": "odd"})), "pooling 'odd'"),
        ("BertModel", lambda: Path("lines.txt").write_text("good\n" * 99), "1 distinct samples"),
        ("BertModel", lambda: [x.unlink() for x in Path("m").glob("tokenizer*")], "tokenizer"),
        ("BertModel", lambda: Path("m/model.safetensors").write_text("?"), "cannot be opened"),
    ],
)
def test_refusals(compress, architecture, spoil, message):
    saved(architecture)
    spoil()
    assert message in refusal(compress())


def test_a_compressed_module_drops_into_a_pipeline_and_exports():
    model, tokenizer = saved("BertForSequenceClassification")
    samples = [tokenizer(texts(10, seed), padding=True, return_tensors="pt") for seed in range(15)]
    fast, new = sparse8.torch.compress(model, samples, sparsity=0.3), texts(20, seed=99)
    assert isinstance(fast.bert.encoder.layer[0].output.dense, sparse8.torch.Linear)
    ours, theirs = (
        transformers.pipeline("text-classification", each, tokenizer=tokenizer)(new, top_k=None)
        for each in (fast, model)
    )
    assert [x[0]["score"] for x in ours] == pytest.approx([x[0]["score"] for x in theirs], abs=0.1)

    sparse8.torch.export(fast, tokenizer("good film", return_tensors="pt"), "m.safetensors")
    inputs = tokenizer(new, padding=True, return_tensors="pt")
    assert relative(answers(inputs)["logits"], fast(**inputs).logits.numpy()) < 0.02


def example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, "lines.txt", *arguments, "--model", "m"]
    return subprocess.check_output(command, text=True).splitlines()[-1]


def test_the_classifier_example():
    model, tokenizer = saved("BertForSequenceClassification")
    logits = model(**tokenizer(texts(50), padding=True, return_tensors="pt")).logits
    model.classifier.bias -= logits.mean(0)  # so that it gives both labels
    model.save_pretrained("m")
    same, count = map(
        int, re.findall(r"\d+", example("text_classifier.py", "--min-agreement", "0.9"))
    )
    assert same >= count - 2 == 13
    assert sparse8.load("classifier.safetensors").outputs[0].name == "logits"


def test_the_embedder_example():
    saved("BertModel", num_hidden_layers=1)
    add_modules(("Pooling", {"pooling_mode": "mean"}), ("Normalize", {}))
    Path("lines.txt").write_text("\n".join(texts(150)))
    assert example("embedder.py", texts(8)[7]).endswith(f": {texts(8)[7]}")


def test_a_compressed_encoder_skips_padding_and_has_a_card(cli):  # noqa: F811
    saved("BertForTokenClassification", num_labels=5)
    assert cli("compress m --max-tokens 20 -o m.safetensors --json").json["judged_on"] == "stand-in"
    model = sparse8.load("m.safetensors")
    assert (model.card["source"], model.card["options"]) == ("m", {"max_tokens": 20})
    assert model.outputs[0].shape == (None, None, 5)
    inputs = model.tokens(["good film", "the plot was very very dull"])
    logits = model(inputs)["logits"]
    assert not logits[inputs["attention_mask"] == 0].any()
    np.testing.assert_array_equal(logits[0, :4], model(model.tokens(["good film"]))["logits"][0])
    compared = cli("compare m m.safetensors --text lines.txt --json").json
    assert compared["measure"] == "same_tag"
    assert compared["agreement"] > 0.9


def test_a_multi_label_classifier_is_judged_by_its_set_of_labels(compress):
    saved("BertForSequenceClassification", num_labels=4, problem_type="multi_label_classification")
    assert compress().json["measure"] == "same_label_set"
