"""Random graphs in ONNX Runtime's three quantized forms give its answers."""

from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from sparse8 import Model, Sparse8Error
from tests.formats import graphs
from tests.formats.graphs import WIDTH, Builder

GRAPHS = 500
STEPS = {
    "matmul": lambda g, x: g.MatMul(x, g.weight()),
    "linear": lambda g, x: g.linear(x),
    "gemm": lambda g, x: g.Gemm(x, g.weight().T, g.bias(), transB=1),
    "scaled gemm": lambda g, x: g.Gemm(x, g.weight(), g.bias(), alpha=0.5, beta=2.0),
    "bias": lambda g, x: g.Add(g.bias(), x),
    "shift": lambda g, x: g.Add(x, g.rng.normal()),
    "relu": lambda g, x: g.Relu(x),
    "clip": lambda g, x: g.Clip(x, *np.sort(g.rng.uniform(-2, 2, 2))),
    "relu6": lambda g, x: g.Clip(x, 0.0, 6.0),
    "ceiling": lambda g, x: g.Clip(x, "", g.rng.uniform(-1, 1)),
    "floor": lambda g, x: g.Max(x, g.bias() - 1),
    "gelu": lambda g, x: g.Gelu(x),
    "erf gelu": lambda g, x: g.erf_gelu(x),
    "identity": lambda g, x: g.Identity(x),
    # A chain runs none of these.
    "tanh gelu": lambda g, x: g.Gelu(x, approximate="tanh"),
    "sigmoid": lambda g, x: g.Sigmoid(x),
    "leaky": lambda g, x: g.LeakyRelu(x),
    "scale": lambda g, x: g.Mul(x, g.rng.uniform(-1, 1, WIDTH)),
    "reshape": lambda g, x: g.Reshape(x, np.array([-1, WIDTH])),
    "residual": lambda g, x: g.Add(g.linear(x), x),
}
PRODUCTS = list(STEPS)[:4]
ODDS = np.array([2, 4, 3, 1, 3, 1, 6, 4, 1, 1, 1, 2, 1, 1, 0.5, 1, 0.5, 0.5, 0.5, 1])
#: Where each operator that rounds has its scale.
SCALES = {"QuantizeLinear": 1, "QLinearMatMul": 6, "QGemm": 7, "QLinearAdd": 6, "QLinearMul": 6}
SCALES |= {"QLinearSigmoid": 3, "QLinearLeakyRelu": 3}


def random_graph(seed):
    g = Builder(seed)
    names = g.rng.choice(list(STEPS), g.rng.integers(1, 6), p=ODDS / ODDS.sum()).tolist()
    names.insert(int(g.rng.random() < 0.15), g.rng.choice(PRODUCTS))
    x = g.input()
    for name in names:
        x = STEPS[name](g, x)
    options = {"per_channel": bool(g.rng.integers(2)), "signed": g.rng.random() < 0.3}
    return g.model(x), names, options


def answer_and_rounding(model, x):
    """ONNX Runtime's answer, and the sum of the steps of all the pairs that it rounded to."""
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    nodes, probed = model.graph.node, type(model).FromString(model.SerializeToString())
    fixed = [
        constants[node.input[SCALES[node.op_type]]] for node in nodes if node.op_type in SCALES
    ]
    probed.graph.output.extend(
        helper.make_tensor_value_info(node.output[1], TensorProto.FLOAT, None)
        for node in nodes
        if node.op_type == "DynamicQuantizeLinear"
    )
    answer, *chosen = graphs.by_onnx_runtime(probed, x)
    return answer, sum(scale.max() for scale in fixed + chosen)


def is_fair(refusal, model):
    """The quantizer left every weight in floats, or ONNX Runtime can't optimize what it wrote."""
    if "holds no quantized linear layer" in refusal:
        return not any(
            w.data_type == TensorProto.INT8 and len(w.dims) == 2 for w in model.graph.initializer
        )
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        graphs.by_onnx_runtime(model, graphs.samples(), optimized=True)
    return "ONNX Runtime cannot run" in refusal


@pytest.mark.parametrize("form", graphs.FORMS)
def test_a_random_graph_is_refused_or_right(form):
    # The quantizer sees only the first rows; the others go far beyond its ranges.
    x = np.concatenate([graphs.samples(), graphs.samples(16, spread=6, seed=2)])
    outcomes, exact = Counter(), []
    for seed in range(GRAPHS):
        source, steps, options = random_graph(seed)
        try:
            model = graphs.quantized(source, form, **options)
            expected, rounding = answer_and_rounding(model, x)
        except Exception:  # ONNX Runtime can't quantize every graph, nor run all that it writes
            outcomes["no answer"] += 1
            continue
        try:
            loaded = graphs.runnable(graphs.read(model))
        except Sparse8Error as refusal:
            assert is_fair(str(refusal), model), (seed, steps)
            outcomes["refused"] += 1
            continue
        is_chain = isinstance(loaded, Model)
        outcomes["chain" if is_chain else "network"] += 1
        found = loaded(x)
        errors = np.abs(found - expected)
        assert found.shape == expected.shape
        assert errors.max() <= rounding, (seed, steps)
        if not is_chain:
            exact.append(np.mean(errors < 1e-4))
    assert outcomes["chain"] >= GRAPHS / 4
    assert outcomes["chain"] + outcomes["network"] >= 0.85 * GRAPHS, outcomes
    # A network drops no rounding, so only a tie can fall the other way.
    assert np.mean(exact) > 0.999
