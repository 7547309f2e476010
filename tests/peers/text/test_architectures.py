"""A tiny model of each architecture, through export, quantization and the runtime.

docs/reference/hugging-face.md lists these.
"""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from sparse8.errors import FormatError, TensorError
from sparse8.torch.huggingface import HuggingFaceModel
from tests.peers.text.tiny import POSITIONS, VOCABULARY, bert_tokenizer, relative, saved, texts

PAGE = Path(__file__).parents[3] / "docs/reference/hugging-face.md"
NOISE = 0.06
SPECIAL_IDS = {"bos_token_id": 2, "eos_token_id": 3}
DISENTANGLED = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
DEBERTA_V3 = DISENTANGLED | {
    "position_buckets": 16,
    "position_biased_input": False,
    "type_vocab_size": 0,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
}
T5 = {"d_kv": 16, "d_ff": 64, "max_position_embeddings": None}
XLNET = {"max_position_embeddings": None, "d_head": 16, "d_inner": 64}
BIG_BIRD = {"block_size": 4, "num_random_blocks": 1}
#: By its name in the docs, the class and the settings that it needs beside the usual sizes.
WORKING = {
    "ALBERT": ("AlbertModel", {"embedding_size": 16}),
    "BERT": ("BertModel", {}),
    "BigBird": ("BigBirdModel", {"attention_type": "original_full"}),
    "CamemBERT": ("CamembertModel", {}),
    "ConvBERT": ("ConvBertModel", {"embedding_size": 32}),
    "Data2VecText": ("Data2VecTextModel", {}),
    "DeBERTa": ("DebertaModel", DISENTANGLED),
    "DeBERTa-v3": ("DebertaV2Model", DEBERTA_V3),
    "DistilBERT": ("DistilBertModel", {"hidden_dim": 64}),
    "ELECTRA": ("ElectraModel", {"embedding_size": 16}),
    "ERNIE": ("ErnieModel", {}),
    "ESM": ("EsmModel", {"position_embedding_type": "rotary"}),
    "EuroBERT": ("EuroBertModel", {"num_key_value_heads": 2, "mask_token_id": 4, **SPECIAL_IDS}),
    "FlauBERT": ("FlaubertModel", {"pad_index": 1}),
    "I-BERT": ("IBertModel", {}),
    "LUKE": ("LukeModel", {"entity_vocab_size": 4, "entity_emb_size": 8}),
    "Megatron-BERT": ("MegatronBertModel", {}),
    "MobileBERT": ("MobileBertModel", {"embedding_size": 16, "intra_bottleneck_size": 16}),
    "ModernBERT": (
        "ModernBertModel",
        {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3, **SPECIAL_IDS},
    ),
    "MPNet": ("MPNetModel", {}),
    "mT5": ("MT5EncoderModel", T5),
    "NomicBERT": ("NomicBertModel", {}),
    "Nyströmformer": ("NystromformerModel", {}),
    "RemBERT": ("RemBertModel", {"input_embedding_size": 16, "output_embedding_size": 16}),
    "RoBERTa": ("RobertaModel", {}),
    "RoBERTa-PreLayerNorm": ("RobertaPreLayerNormModel", {}),
    "RoFormer": ("RoFormerModel", {}),
    "T5": ("T5EncoderModel", T5),
    "XLM": ("XLMModel", {"pad_index": 1}),
    "XLM-RoBERTa": ("XLMRobertaModel", {}),
    "XLM-RoBERTa-XL": ("XLMRobertaXLModel", {}),
    "XLNet": ("XLNetModel", XLNET),
}
#: The same, and the reason that is given.
REFUSED = {
    "BART": ("BartModel", {"decoder_layers": 1, "decoder_attention_heads": 2}, "has a decoder"),
    "FNet": ("FNetModel", {}, "cannot export the model to ONNX: .*fft"),
    "Funnel": (
        "FunnelModel",
        {"num_hidden_layers": None, "block_sizes": [1, 1], "d_head": 16, "d_inner": 64},
        "its ONNX export",
    ),
    "Longformer": ("LongformerModel", {"attention_window": 8}, "its ONNX export"),
}


def alone(model, tokenizer, text, output="last_hidden_state", **options):
    inputs = tokenizer(text, return_tensors="pt", **options)
    with torch.no_grad():
        return model(**inputs)[output][0].numpy()


@pytest.mark.parametrize("name", WORKING)
def test_it_is_right_at_two_tokens_at_its_longest_and_in_a_batch(compressed, name):
    architecture, settings = WORKING[name]
    has_no_limit = "max_position_embeddings" in settings
    tokenizer = bert_tokenizer(**{"model_max_length": POSITIONS} if has_no_limit else {})
    model, tokenizer = saved("m", architecture, tokenizer, num_hidden_layers=2, **settings)
    ours = compressed()
    assert POSITIONS - 2 <= ours.max_tokens <= POSITIONS
    for batch in ([""], [" ".join(texts(20, seed=5))], texts(5, seed=6)):
        call = ours.tasks.tensors(batch)
        found = call.answer(map(ours, call.inputs()))["last_hidden_state"]
        for text, rows in zip(batch, found, strict=True):
            expected = alone(model, tokenizer, text, truncation=True, max_length=ours.max_tokens)
            assert relative(rows[: len(expected)], expected) < NOISE
    # Tensors get what PyTorch gives them, even where padding changes that.
    inputs = tokenizer(texts(5, seed=6), padding=True, return_tensors="pt")
    found = ours({name: x.numpy() for name, x in inputs.items()})["last_hidden_state"]
    with torch.no_grad():
        expected = model(**inputs)[0]
    is_token = inputs.attention_mask.bool()
    assert relative(found[is_token.numpy()], expected[is_token]) < NOISE


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_one_line_with_the_reason(tmp_path, capfd, name):
    architecture, settings, reason = REFUSED[name]
    saved(tmp_path, architecture, **settings)
    capfd.readouterr()
    with pytest.raises(FormatError, match=f"^[^\n]*{reason}[^\n]*$"):
        HuggingFaceModel(str(tmp_path)).export()
    assert capfd.readouterr() == ("", "")


def test_the_docs_list_these():
    def listed(label):
        return re.search(rf"^\| {label} \| (.*) \|$", PAGE.read_text(), re.MULTILINE)[1].split(", ")

    assert listed("Supported") == list(WORKING)
    assert listed("Refused") == list(REFUSED)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("DebertaForSequenceClassification", DISENTANGLED | {"pooler_hidden_size": 32}),
        ("XLNetForSequenceClassification", XLNET),
    ],
)
def test_classifiers_that_pick_their_token_in_other_ways(compressed, architecture, settings):
    model, tokenizer = saved("m", architecture, num_labels=4, **settings)
    batch = texts(12, seed=6)
    expected = [alone(model, tokenizer, text, "logits") for text in batch]
    assert relative(compressed().classify(batch, raw_scores=True), expected) < NOISE


def test_an_export_that_goes_wrong_at_some_length_is_used_only_below_it(compressed):
    model, tokenizer = saved("m", "BigBirdModel", max_position_embeddings=96, **BIG_BIRD)
    with pytest.raises(
        FormatError, match=r"at 96 its ONNX export gives other answers.* right at 24"
    ):
        HuggingFaceModel("m").export()
    ours, text = compressed("--max-tokens 24"), "good " * 22
    found = ours(dict(tokenizer([text], return_tensors="np")))["last_hidden_state"][0]
    assert relative(found, alone(model, tokenizer, text)) < NOISE
    with pytest.raises(TensorError, match="at most 24"):
        ours(dict(tokenizer([text + "film"], return_tensors="np")))


def test_dynamic_rope_is_not_used_past_its_base_length(compressed):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    _, tokenizer = saved("m", "NomicBertModel", rope_parameters=rope)
    with pytest.raises(FormatError, match="at 120 its ONNX export gives other answers"):
        HuggingFaceModel("m", max_tokens=120).export()
    with pytest.raises(TensorError, match=f"at most {POSITIONS}"):
        compressed()(dict(tokenizer(["good " * POSITIONS], return_tensors="np")))


def test_a_model_whose_tokenizer_runs_only_in_python_takes_tensors(compressed):
    Path("vocab.txt").write_text("\n".join(VOCABULARY))
    model, tokenizer = saved("m", "BertModel", transformers.BertJapaneseTokenizer("vocab.txt"))
    ours = compressed()
    found = ours(dict(tokenizer(["a good film"], return_tensors="np")))["last_hidden_state"][0]
    assert relative(found, alone(model, tokenizer, "a good film")) < NOISE
    with pytest.raises(ValueError, match="runs only in Python"):
        ours.tasks.tensors(["a good film"])


def test_a_length_past_the_table_of_positions_is_refused(tmp_path):
    saved(tmp_path, "RobertaModel")
    assert np.shape(HuggingFaceModel(str(tmp_path)).tokens(["a " * 99])["input_ids"]) == (1, 46)
    with pytest.raises(ValueError, match=r"max_tokens is 47.* 46"):
        HuggingFaceModel(str(tmp_path), max_tokens=47)
