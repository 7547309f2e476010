"""A text embedder with MiniLM's sizes and random weights, so that nothing is downloaded."""

import numpy as np
import tokenizers

from benchmarks.http.layers import random_state
from sparse8.spec.metadata import Metadata
from sparse8.spec.text import TextSettings
from tests.runtime.network.graphs import state_of

WORDS, MAX_TOKENS = 1000, 512
_BLOCK = """
    q# = LAYER q# (x#)
    k# = LAYER k# (x#)
    v# = LAYER v# (x#)
    qs# = Reshape(q#, split)
    ks# = Reshape(k#, split)
    vs# = Reshape(v#, split)
    qt# = Transpose<perm=[0, 2, 1, 3]>(qs#)
    kt# = Transpose<perm=[0, 2, 3, 1]>(ks#)
    vt# = Transpose<perm=[0, 2, 1, 3]>(vs#)
    products# = MatMul(qt#, kt#)
    scores# = Add(products#, bias)
    weights# = Softmax(scores#)
    mixed# = MatMul(weights#, vt#)
    joined# = Transpose<perm=[0, 2, 1, 3]>(mixed#)
    flat# = Reshape(joined#, merge)
    o# = LAYER o# (flat#)
    attended# = Add(o#, x#)
    h# = LayerNormalization(attended#, gains, shifts)
    up# = LAYER up# activation="gelu" (h#)
    down# = LAYER down# (up#)
    total# = Add(down#, h#)
    x@ = LayerNormalization(total#, gains, shifts)
"""
_GRAPH = """
encoder (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
    => (float[batch, {width}] sentence_embedding) {{
    x0 = Gather(table, input_ids)
    seen = Cast<to=9>(attention_mask)
    seen4 = Unsqueeze(seen, middle)
    bias = Where(seen4, zero, lowest)
    {blocks}
    sentence_embedding = Gather<axis=1>(x{depth}, first)
}}"""


def encoder(width=384, depth=6, head_width=32):
    square = random_state(width, width, 0)
    shapes = dict.fromkeys("qkvo", square)
    shapes |= {"up": random_state(4 * width, width, 0), "down": random_state(width, 4 * width, 0)}
    layers = {f"{name}{n}": state for n in range(depth) for name, state in shapes.items()}
    blocks = "".join(_BLOCK.replace("#", str(n)).replace("@", str(n + 1)) for n in range(depth))
    constants = {
        "table": np.random.default_rng(0).normal(size=(WORDS, width)),
        "split": [0, 0, width // head_width, head_width],
        "merge": [0, 0, width],
        "middle": [1, 2],
        "first": 0,
        "zero": 0.0,
        "lowest": np.finfo(np.float32).min,
        "gains": np.ones(width),
        "shifts": np.zeros(width),
    }
    graph = _GRAPH.format(width=width, depth=depth, blocks=blocks)
    metadata = Metadata(text=_text_settings(), padding_mask="attention_mask")
    return state_of(graph, constants, layers, dynamic="row", metadata=metadata)


def _text_settings():
    vocabulary = {f"w{index}": index for index in range(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="w0"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return TextSettings(task="embed", tokenizer=tokenizer.to_str(), max_tokens=MAX_TOKENS)


def tokens(rows, length, seed=0):
    ids = np.random.default_rng(seed).integers(1, WORDS, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def sentences(count, seed=0):
    """Of 10 to 40 tokens."""
    random = np.random.default_rng(seed)
    lengths = random.integers(10, 41, count)
    return [" ".join(f"w{word}" for word in random.integers(1, WORDS, n)) for n in lengths]
