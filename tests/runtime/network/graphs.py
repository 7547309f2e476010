"""Small networks from ONNX's text form, and their meaning by ONNX's own evaluator."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from sparse8 import Network
from sparse8.runtime.network import lowering
from sparse8.spec.network import NetworkState
from tests import reference
from tests.layers import random_state

WIDTH = 24


def state_of(text, constants=None, layers=None, opset=17, **fields):
    """`y = LAYER a (x)` applies the layer a, which is WIDTH by WIDTH unless `layers` has it."""
    lines = []
    for line in text.splitlines():
        if "LAYER" in line:
            output, _, _, layer, rest = line.split(maxsplit=4)
            more, _, arguments = rest.rpartition("(")
            attributes = ", ".join(filter(None, [f'layer="{layer}"', more.strip()]))
            line = f"{output} = sparse8.Linear<{attributes}>({arguments}"
        lines.append(line)
    imports = f'"": {opset}, "sparse8": 1, "com.microsoft": 1'
    model = onnx.parser.parse_model(
        f"<ir_version: 9, opset_import: [{imports}]>" + "\n".join(lines)
    )
    for name, value in (constants or {}).items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    uses = [node.attribute[0].s.decode() for node in model.graph.node if node.domain == "sparse8"]
    states = {name: _gentle_layer(seed) for seed, name in enumerate(uses)}
    return NetworkState(model, states | (layers or {}), **fields)


def _gentle_layer(seed):
    """Its outputs are near 1, so that softmax over their products picks no single key."""
    state = random_state(WIDTH, WIDTH, seed=seed)
    return state | {"weight_scales": state["weight_scales"] / 6, "bias": state["bias"] / 6}


def meaning(state, inputs, dynamic=None):
    class Linear(OpRun):
        op_domain = "sparse8"

        def _run(self, x, layer, input_datatype=None, **parameters):
            fields = state.layers[layer].to_fields()
            if x.dtype == np.float32 and "input_scale" not in parameters | fields:
                parameters["dynamic"] = dynamic or state.dynamic
            return (reference.call(fields, x, **parameters),)

    model = helper.make_model(state.model.graph, opset_imports=state.model.opset_import)
    with np.errstate(all="ignore"):
        outputs = ReferenceEvaluator(model, new_ops=[Linear]).run(None, inputs)
    return {spec.name: output for spec, output in zip(state.outputs, outputs, strict=True)}


def unfused(state):
    """The network with every node but its layers on ONNX Runtime."""
    with patch.multiple(lowering, FUSED_OPERATORS={}, view_step=lambda *_: None):
        return Network(state)


def checked_steps(state, inputs):
    """Checks the network's answer. Returns how many steps of each kind gave it."""
    network = Network(state)
    outputs, expected = network(inputs), meaning(state, inputs)
    assert list(outputs) == list(expected)
    for name, output in outputs.items():
        np.testing.assert_allclose(output, expected[name], rtol=2e-5, atol=2e-5, strict=True)
    return Counter(step.kind for step in network.profile(inputs))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def encoder():
    """Embeddings, a block of attention and a layer norm, as a BERT export has them."""
    text = """
    encoder (int64[batch, length] ids, int64[batch, length] mask)
        => (float[batch, length, 24] hidden, float[batch, 24] pooled) {
        shape = Shape(ids)
        length = Gather(shape, second)
        places = Slice(positions, first, length, second)
        words = Gather(word_table, ids)
        order = Gather(position_table, places)
        x = Add(words, order)
        q = LAYER q (x)
        k = LAYER k (x)
        v = LAYER v (x)
        split = Concat<axis=0>(shape, heads)
        q4 = Reshape(q, split)
        k4 = Reshape(k, split)
        v4 = Reshape(v, split)
        qt = Transpose<perm=[0, 2, 1, 3]>(q4)
        kt = Transpose<perm=[0, 2, 3, 1]>(k4)
        vt = Transpose<perm=[0, 2, 1, 3]>(v4)
        seen = Cast<to=9>(mask)
        seen4 = Unsqueeze(seen, middle)
        bias = Where(seen4, zero, lowest)
        products = MatMul(qt, kt)
        scores = Add(products, bias)
        weights = Softmax(scores)
        mixed = MatMul(weights, vt)
        joined = Transpose<perm=[0, 2, 1, 3]>(mixed)
        flat = Reshape(joined, merge)
        total = Add(flat, x)
        hidden = LayerNormalization(total, gains, shifts)
        pooled = ReduceMean<axes=[1], keepdims=0>(hidden)
    }"""
    constants = {
        "first": [0],
        "second": [1],
        "middle": [1, 2],
        "heads": [3, -1],
        "merge": [0, 0, WIDTH],
        "zero": 0.0,
        "lowest": np.finfo(np.float32).min,
        "positions": np.arange(40)[None],
        "word_table": floats(100, WIDTH),
        "position_table": floats(40, WIDTH, seed=1),
        "gains": floats(WIDTH, seed=2),
        "shifts": floats(WIDTH, seed=3),
    }
    return state_of(text, constants)


def tokens(batch, length, seed=0):
    ids = np.random.default_rng(seed).integers(0, 100, (batch, length))
    return {"ids": ids, "mask": (ids > 20).astype(np.int64)}
