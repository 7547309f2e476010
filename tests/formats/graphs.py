"""Builds small ONNX graphs, quantizes them with ONNX Runtime, and runs them there and here."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import sparse8
from sparse8 import formats
from sparse8.spec.network import NetworkState

FORMS = "dynamic", "QDQ", "QOperator"
MICROSOFT = {"domain": "com.microsoft"}
WIDTH = 8


class Builder:
    """`g.Relu(x)` adds a node and gives its output. An operand that is no name is a constant."""

    def __init__(self, seed=0, opset=21):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.constants, self.inputs = [], [], []

    def input(self, name="x", shape=("rows", WIDTH), dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def add(*operands, outputs=1, name=None, **attributes):
            name = name or f"{operator}{len(self.nodes)}"
            names = [each if isinstance(each, str) else self.constant(each) for each in operands]
            made = [f"{name}:{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(operator, names, made, name, **attributes))
            return made[0] if outputs == 1 else made

        return add

    def weight(self, shape=(WIDTH, WIDTH)):
        """`[in, out]`, with columns of length 1, so that a product keeps the size of errors."""
        weight = self.rng.normal(size=shape)
        return weight / np.linalg.norm(weight, axis=0)

    def int8_weight(self, shape=(WIDTH, WIDTH)):
        """Seven bits, because ONNX Runtime's sums saturate with more on CPUs that lack VNNI."""
        return self.rng.integers(-63, 64, shape).astype(np.int8)

    def bias(self, width=WIDTH):
        return self.rng.normal(size=width)

    def linear(self, x, shape=(WIDTH, WIDTH), name=None):
        return self.Add(self.MatMul(x, self.weight(shape), name=name), self.bias(shape[1]))

    def erf_gelu(self, x):
        return self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, 2**0.5)), 1.0)), 0.5)

    def paired(self, x, scale, zero_point):
        """`x`, rounded to a uint8 pair."""
        pair = scale, np.uint8(zero_point)
        return self.DequantizeLinear(self.QuantizeLinear(x, *pair), *pair)

    def qdq_product(self, x, name=None):
        return self.MatMul(
            x, self.DequantizeLinear(self.int8_weight(), 0.01, np.int8(0)), name=name
        )

    def model(self, *outputs, dtype=TensorProto.FLOAT):
        ends = [helper.make_tensor_value_info(name, dtype, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, ends, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return onnx.shape_inference.infer_shapes(model)


def samples(rows=32, spread=1.0, seed=1):
    return np.random.default_rng(seed).normal(0, spread, (rows, WIDTH)).astype(np.float32)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self._feeds = iter([feed])

    def get_next(self):
        return next(self._feeds, None)


def quantized(model, form, feed=None, signed=False, **options):
    """The model after ONNX Runtime's quantizer, which `feed` calibrates."""
    options = {"reduce_range": True} | options
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            onnx.save(model, source)
            if form == "dynamic":
                quantization.quantize_dynamic(source, target, **options)
            else:
                quantization.quantize_static(
                    source,
                    target,
                    _Calibration(feed or {"x": samples()}),
                    quantization.QuantFormat[form],
                    activation_type=quantization.QuantType["QInt8" if signed else "QUInt8"],
                    **options,
                )
            return onnx.load(target)
    finally:
        logging.disable(logging.NOTSET)


def residual_mlp(form="dynamic"):
    """Three layers, with the inputs `x` and `skip` and two outputs; and a feed for it."""
    g = Builder()
    x, skip = g.input(), g.input("skip")
    hidden = g.Relu(g.linear(g.Add(x, skip), (WIDTH, 16), "up"))
    total = g.Add(g.linear(hidden, (16, WIDTH), "down"), x)
    score = g.Sigmoid(g.Gemm(total, g.weight((WIDTH, 3)).T, g.bias(3), transB=1, name="head"))
    feed = {"x": samples(), "skip": samples(seed=2)}
    return quantized(g.model(total, score), form, feed, per_channel=True), feed


def by_onnx_runtime(model, feed, optimized=False):
    """The outputs in order, by default with each node run as it is written."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    data = model if isinstance(model, bytes) else model.SerializeToString()
    session = onnxruntime.InferenceSession(data, options)
    return session.run(
        None, feed if isinstance(feed, dict) else {session.get_inputs()[0].name: feed}
    )


def read(model, layers=None, **options):
    return formats.read(model.SerializeToString(), "onnx", layers, **options)


def runnable(definition):
    if not isinstance(definition, NetworkState):
        return sparse8.Model(map(sparse8.SparseLinear.from_state, definition))
    return sparse8.Network(definition)


def by_sparse8(definition, feed):
    """The outputs in order."""
    found = runnable(definition)(feed)
    return list(found.values()) if isinstance(found, dict) else [found]


def operators(network):
    return [node.op_type for node in network.model.graph.node]
