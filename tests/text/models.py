"""Tiny text models, built without PyTorch: an embedding table, one layer, and mean pooling."""

import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from sparse8.spec.metadata import Metadata
from sparse8.spec.text import TextSettings
from tests.layers import random_state
from tests.runtime.network.graphs import WIDTH, state_of

WORDS = "the a film plot cast was is very not good bad long dull fine and but query :".split()  # noqa: SIM905
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, "##s", "##ing", "cafe", "東", ","]
MAX_TOKENS = 16
LABELS = {
    "rerank": ("LABEL_0",),
    "classify": ("bad", "=fair", "good"),
    "tag": ("O", "B-WHO", "I-WHO", "B-WHAT", "I-WHAT"),
}
_ACTIVATIONS = {"rerank": "sigmoid", "classify": "softmax", "tag": "softmax"}


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(1, 7))) for _ in range(count)]


def wordpiece():
    ids = {token: id for id, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.add_special_tokens(VOCABULARY[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def settings_of(task="embed", **fields):
    usual = {"task": task, "tokenizer": wordpiece().to_str(), "max_tokens": MAX_TOKENS}
    if task in LABELS:
        usual |= {"labels": LABELS[task], "activation": _ACTIVATIONS[task]}
    return TextSettings.parse(usual | fields)


def text_state(task="embed", seed=0, **fields):
    width = len(LABELS[task]) if task in LABELS else WIDTH
    is_per_token = task in ("tag", "encode")
    name = {"embed": "sentence_embedding", "encode": "last_hidden_state"}.get(task, "logits")
    pooling = f"""
        mask = Cast<to=1>(attention_mask)
        weights = Unsqueeze(mask, two)
        kept = Mul(tokens, weights)
        total = ReduceSum<keepdims=0>(kept, one)
        count = ReduceSum<keepdims=0>(weights, one)
        {name} = Div(total, count)"""
    inputs = ("input_ids", "attention_mask", "token_type_ids")
    graph = f"""
    text ({", ".join(f"int64[batch, sequence] {each}" for each in inputs)})
        => (float[batch, {"sequence, " * is_per_token}{width}] {name}) {{
        words = Gather(table, input_ids)
        types = Gather(type_table, token_type_ids)
        x = Add(words, types)
        {name if is_per_token else "tokens"} = LAYER a (x)
        {"" if is_per_token else pooling}
    }}"""
    random = np.random.default_rng(seed)
    constants = {
        "table": random.normal(size=(len(VOCABULARY), WIDTH)),
        "type_table": random.normal(size=(2, WIDTH)) / 2,
        "one": [1],
        "two": [2],
    }
    layer = random_state(width, WIDTH, sparsity=0.3, seed=seed)
    layer["weight_scales"] = layer["weight_scales"] / 3
    settings = settings_of(task, **fields)
    mask = "attention_mask" if settings.ignores_padding else None
    metadata = Metadata(text=settings, padding_mask=mask)
    return state_of(graph, constants, {"a": layer}, dynamic="row", metadata=metadata)
