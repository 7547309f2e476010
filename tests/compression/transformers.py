"""A float encoder with several heads, whose sizes and ending a test chooses."""

import numpy as np

from tests.compression.models import WORDS, features, matrix, model_of, normal

WIDTH, HEADS, HEAD_WIDTH = 64, 4, 32
_BLOCK = """
    q# = MatMul(x#, query#)     qb# = Add(q#, query_bias)
    k# = MatMul(x#, key#)       v# = MatMul(x#, value#)
    qs# = Reshape(qb#, split)   qt# = Transpose<perm=[0, 2, 1, 3]>(qs#)
    ks# = Reshape(k#, split)    kt# = Transpose<perm=[0, 2, 3, 1]>(ks#)
    vs# = Reshape(v#, v_split)  vt# = Transpose<perm=[0, 2, 1, 3]>(vs#)
    products# = MatMul(qt#, kt#)
    SCORES
    weights# = Softmax(scores#)
    mixed# = MatMul(weights#, vt#)
    joined# = Transpose<perm=[0, 2, 1, 3]>(mixed#)
    flat# = Reshape(joined#, merge)
    o# = MatMul(flat#, out#)
    attended# = Add(o#, x#)
    h# = LayerNormalization(attended#, gains)
    up# = MatMul(h#, wide#)     on# = Relu(up#)     down# = MatMul(on#, narrow#)
    total# = Add(down#, h#)
    x@ = LayerNormalization(total#, gains)
"""
SCORES = {
    "plain": "scaled# = Mul(products#, scale) scores# = Add(scaled#, bias)",
    "a bias for each head": """scaled# = Mul(products#, scale) masked# = Add(scaled#, bias)
        scores# = Add(masked#, by_head)""",
    "a mask in the first block's shape": """heads# = Shape<end=2>(qt0)
        full# = Concat<axis=0>(heads#, ones) spread# = Expand(bias, full#)
        scaled# = Mul(products#, scale) scores# = Add(scaled#, spread#)""",
    "a scale from the width": """shape# = Shape<start=3>(qt#) width# = Cast<to=1>(shape#)
        root# = Sqrt(width#) scaled# = Div(products#, root#) scores# = Add(scaled#, bias)""",
}
_ENDINGS = {
    "classify": ("float[n, 3]", "token = Gather<axis=1>(x2, zero) logits = Gemm(token, head)"),
    "tag": ("float[n, length, 3]", "logits = MatMul(x2, head)"),
}


def transformer(task="tag", scores="plain", gain=1, **constants):
    """`gain` is on what each block adds to its input."""
    block = _BLOCK.replace("SCORES", SCORES[scores])
    text = f"""encoder (int64[n, length] input_ids, int64[n, length] attention_mask)
        => ({_ENDINGS[task][0]} logits) {{
        x0 = Gather(table, input_ids)
        seen = Cast<to=9>(attention_mask)
        seen4 = Unsqueeze(seen, middle)
        bias = Where(seen4, nothing, lowest)
        {"".join(block.replace("#", str(n)).replace("@", str(n + 1)) for n in range(2))}
        {_ENDINGS[task][1]}
    }}"""
    inner = HEADS * HEAD_WIDTH
    shapes = dict.fromkeys(("query", "key", "value"), (WIDTH, inner))
    shapes |= {"out": (inner, WIDTH), "wide": (WIDTH, 256), "narrow": (256, WIDTH)}
    weights = {
        f"{name}{n}": matrix(*shape, seed=10 * n + at)
        for n in range(2)
        for at, (name, shape) in enumerate(shapes.items())
    }
    weights |= {name: gain * x for name, x in weights.items() if name[:-1] in ("out", "narrow")}
    others = {"split": [0, 0, HEADS, HEAD_WIDTH], "merge": [0, 0, inner], "middle": [1, 2]}
    others["ones"] = [1, 1]
    others |= {"zero": 0, "nothing": 0.0, "lowest": np.finfo("f4").min, "scale": HEAD_WIDTH**-0.5}
    others |= {"table": features(WORDS, WIDTH), "gains": 1 + normal(WIDTH) / 9}
    others |= {"query_bias": normal(inner) / 4, "head": matrix(WIDTH, 3)}
    others |= {"by_head": normal(1, HEADS, 1, 1), "v_split": others["split"]}
    return model_of(text, **weights | others | constants)
