"""Tiny encoders, spelled as Hugging Face's models are when exported and compressed."""

import numpy as np

from sparse8.spec.metadata import Metadata
from tests.layers import random_state
from tests.runtime.network.graphs import floats, state_of

WIDTH, HEADS, WORDS, LONGEST = 32, 2, 50, 160

POSITIONS = {
    "sliced": """
        places = Slice(positions, zeros, length1, ones)
        order = Gather(position_table, places)""",
    "counted": """
        is_pad = Equal(ids, zero)
        is_word = Not(is_pad)
        word = Cast<to=6>(is_word)
        count = CumSum(word, one)
        places = Mul(count, word)
        order = Gather(position_table, places)""",
}
RELATIVE_BIAS = """
        steps = Range(zero, length, one)
        keys = Unsqueeze(steps, zeros)
        queries = Unsqueeze(steps, ones)
        distance = Sub(keys, queries)
        near = Clip(distance, back, ahead)
        picked = Gather(bias_table, near)
        by_head = Transpose<perm=[2, 0, 1]>(picked)
        relative = Add(scaled, by_head)
        scores = Add(relative, bias)"""
#: Each with its output's shape.
HEADS_OF = {
    "mean": (
        f"batch, {WIDTH}",
        """
        column = Unsqueeze(mask, twos)
        share = Cast<to=1>(column)
        kept = Mul(hidden, share)
        sums = ReduceSum<keepdims=0>(kept, ones)
        counts = ReduceSum<keepdims=0>(share, ones)
        safe = Clip(counts, tiny)
        mean = Div(sums, safe)
        size = ReduceL2<axes=[1]>(mean)
        y = Div(mean, size)""",
    ),
    "first": (
        "batch, 3",
        """
        first = Gather<axis=1>(mixed3, zero)
        pooled = LAYER pooler (first)
        squashed = Tanh(pooled)
        logits = Gemm<transB=1>(squashed, classes, class_bias)
        y = Softmax(logits)""",
    ),
    "max": (
        f"batch, {WIDTH}",
        """
        column = Unsqueeze(seen, twos)
        kept = Where(column, hidden, lowest)
        y = ReduceMax<axes=[1], keepdims=0>(kept)""",
    ),
    "tokens": (f"batch, length, {WIDTH}", "y = LAYER tagger (hidden)"),
    "unknown": (f"batch, length, {WIDTH}", "y = Sin(hidden)"),
}


def encoder(head="mean", positions="sliced", relative=False, **settings):
    shape, ending = HEADS_OF[head]
    text = f"""
    encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[{shape}] y) {{
        sizes = Shape(ids)
        length = Gather(sizes, one)
        length1 = Unsqueeze(length, zeros)
        stored = Gather(word_table, ids)
        scales = Gather(word_scales, ids)
        levels = Cast<to=1>(stored)
        words = Mul(levels, scales)
        {POSITIONS[positions]}
        embedded = Add(words, order)
        x = LayerNormalization(embedded, gains, shifts)
        centred = Sub(x, shifts)
        smooth = Mul(centred, smoothing)
        q = LAYER q (smooth)
        k = LAYER k (smooth)
        v = LAYER v (smooth)
        split = Concat<axis=0>(sizes, heads)
        q4 = Reshape(q, split)
        k4 = Reshape(k, split)
        v4 = Reshape(v, split)
        qt = Transpose<perm=[0, 2, 1, 3]>(q4)
        kt = Transpose<perm=[0, 2, 3, 1]>(k4)
        vt = Transpose<perm=[0, 2, 1, 3]>(v4)
        seen = Cast<to=9>(mask)
        seen4 = Unsqueeze(seen, middle)
        bias = Where(seen4, nothing, lowest)
        products = MatMul(qt, kt)
        scaled = Mul(products, scale)
        {RELATIVE_BIAS if relative else "scores = Add(scaled, bias)"}
        weights = Softmax(scores)
        mixed = MatMul(weights, vt)
        joined = Transpose<perm=[0, 2, 1, 3]>(mixed)
        mixed3 = Reshape(joined, merge)
        total = Add(mixed3, x)
        hidden = LayerNormalization(total, gains, shifts)
        {ending}
    }}"""
    constants = {
        **{"zero": 0, "one": 1, "back": -5, "ahead": 3, "zeros": [0], "ones": [1], "twos": [2]},
        **{"middle": [1, 2], "heads": [HEADS, -1], "merge": [0, 0, WIDTH]},
        **{"nothing": 0.0, "tiny": 1e-9, "scale": 0.25, "lowest": np.finfo(np.float32).min},
        "positions": np.arange(LONGEST)[None],
        "word_table": (floats(WORDS, WIDTH) * 30).astype(np.int8),
        "word_scales": np.full((WORDS, 1), 0.03),
        "position_table": floats(LONGEST + 1, WIDTH, seed=1),
        "bias_table": floats(9, HEADS, seed=2),
        "gains": 1 + floats(WIDTH, seed=3) / 4,
        "shifts": floats(WIDTH, seed=4) / 4,
        "smoothing": 1 + floats(WIDTH, seed=5) / 4,
        "classes": floats(3, WIDTH, seed=6),
        "class_bias": floats(3, seed=7),
    }
    names = [line.split()[3] for line in text.splitlines() if "LAYER" in line]
    layers = {name: _layer(seed) for seed, name in enumerate(names)}
    metadata = Metadata(**{"padding_mask": "mask"} | settings)
    return state_of(text, constants, layers, dynamic="row", metadata=metadata)


def _layer(seed):
    state = random_state(WIDTH, WIDTH, seed=seed)
    return state | {"weight_scales": state["weight_scales"] / 6, "bias": state["bias"] / 6}


def batch(*lengths, width=None):
    mask = np.arange(width or max(lengths)) < np.array(lengths)[:, None]
    ids = np.random.default_rng(0).integers(1, WORDS, (len(lengths), LONGEST))
    return {"ids": ids[:, : mask.shape[1]] * mask, "mask": mask.astype(np.int64)}


def sample(inputs, row, length=None):
    return {name: x[row : row + 1, :length] for name, x in inputs.items()}
