"""Small float ONNX models, and samples for them."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

WIDTH, WORDS, LENGTH = 32, 60, 12


def model_of(text, opset=17, **constants):
    imports = f'"": {opset}, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]>{text}")
    for name, value in constants.items():
        array = np.asarray(value)
        is_plain_float = array.dtype == np.float64 and not isinstance(value, Exact)
        array = array.astype(np.float32) if is_plain_float else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


class Exact(np.ndarray):
    """A constant that keeps its type."""


def run(model, inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def matrix(rows, columns, seed=0):
    return normal(rows, columns, seed=seed) / np.float32(rows**0.5)


def features(count, width=WIDTH, seed=0):
    """Like real ones, they vary along fewer directions than there are features."""
    return normal(count, 6, seed=seed) @ matrix(6, width) + 0.05 * normal(count, width, seed=seed)


def mlp(batch="n", **constants):
    text = f"""mlp (float[{batch}, 32] x) => (float[{batch}, 20] y) {{
        a = Gemm(x, first, bias)
        b = Relu(a)
        c = MatMul(b, second)
        d = Relu(c)
        y = MatMul(d, third)
    }}"""
    weights = {"first": matrix(32, 96), "second": matrix(96, 64), "third": matrix(64, 20)}
    return model_of(text, **weights | {"bias": normal(96) / 4} | constants)


def encoder(ending="first", words=WORDS):
    """A BERT block. It ends in a classifier on the first token, or in a vector for each token."""
    ends = {
        "first": (
            "float[n, 3] logits",
            "token = Gather<axis=1>(h, zero) logits = Gemm(token, head)",
        ),
        "tokens": ("float[n, length, 32] hidden", "hidden = Identity(h)"),
    }
    text = f"""encoder (int64[n, length] input_ids, int64[n, length] attention_mask)
        => ({ends[ending][0]}) {{
        x = Gather(table, input_ids)
        q = MatMul(x, query)
        k = MatMul(x, key)
        v = MatMul(x, value)
        kt = Transpose<perm=[0, 2, 1]>(k)
        seen = Cast<to=9>(attention_mask)
        seen3 = Unsqueeze(seen, middle)
        products = MatMul(q, kt)
        scores = Where(seen3, products, lowest)
        weights = Softmax(scores)
        mixed = MatMul(weights, v)
        o = MatMul(mixed, out)
        total = Add(o, x)
        n1 = LayerNormalization(total, gains)
        u = MatMul(n1, up)
        biased = Add(bias, u)
        scaled = Div(biased, root)
        erf = Erf(scaled)
        more = Add(erf, one)
        twice = Mul(biased, more)
        gelu = Mul(twice, half)
        d = MatMul(gelu, down)
        sum = Add(d, n1)
        h = LayerNormalization(sum, gains)
        {ends[ending][1]}
    }}"""
    square = {name: matrix(32, 32, at) for at, name in enumerate(("query", "key", "value", "out"))}
    square["query"] /= 6
    numbers = {"zero": 0, "middle": [1], "lowest": -1e9, "root": 2**0.5, "one": 1.0, "half": 0.5}
    others = {"up": matrix(32, 128), "down": matrix(128, 32), "head": matrix(32, 3)}
    others |= {"table": features(words), "gains": 1 + normal(32) / 9, "bias": normal(128)}
    return model_of(text, **square, **numbers, **others)


def tokens(count, seed=0, padding=0):
    random = np.random.default_rng(seed)
    mask = np.arange(LENGTH) < random.integers(4, LENGTH + 1, (count, 1))
    ids = np.where(mask, random.integers(1, WORDS, mask.shape), padding)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def relative(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)
