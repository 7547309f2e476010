"""A model so small that a call's overhead counts: an MLP with layer norms, 40-320-320-6."""

import subprocess
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from timeit import timeit

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic

import sparse8
from benchmarks.models import engines, zoo

WIDTHS, ROWS = (40, 320, 320, 6), (1, 64)
_ROUNDS, _CALLS = 50, 40


def _write_float(path):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
    mlp (float[rows, 40] x) => (float[rows, 6] y) {
        p0 = MatMul(x, w0)   a0 = Add(p0, b0)  n0 = LayerNormalization(a0, g0, s0)  h0 = Relu(n0)
        p1 = MatMul(h0, w1)  a1 = Add(p1, b1)  n1 = LayerNormalization(a1, g1, s1)  h1 = Relu(n1)
        p2 = MatMul(h1, w2)  y = Add(p2, b2)
    }""")
    normal, constants = np.random.default_rng(0).normal, {}
    for at, (features, channels) in enumerate(pairwise(WIDTHS)):
        constants[f"w{at}"] = normal(0, features**-0.5, (features, channels))
        constants[f"b{at}"] = normal(0, 0.1, channels)
    for at, width in enumerate(WIDTHS[1:-1]):
        constants |= {f"g{at}": normal(1, 0.1, width), f"s{at}": normal(0, 0.1, width)}
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, path)


def _inputs(rows):
    return np.random.default_rng(1).standard_normal((rows, WIDTHS[0]), np.float32)


def _compress(source, path):
    samples = zoo.cached("small-mlp-samples", lambda to: np.save(to, _inputs(2000)), ".npy")
    command = Path(sys.executable).with_name("sparse8"), "compress", source
    subprocess.run([*command, "--calibration", samples, "-o", path], check=True)


def _session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def measure():
    """By rows: our seconds, those of ONNX Runtime's faster form, and that form."""
    source = zoo.cached("small-mlp", _write_float)
    in_int8 = zoo.cached(
        f"small-mlp-dynamic{'-7bit' * engines.SEVEN_BITS}",
        partial(quantize_dynamic, source, per_channel=True, reduce_range=engines.SEVEN_BITS),
    )
    network = sparse8.load(zoo.cached("small-mlp-0", partial(_compress, source), ".safetensors"))
    sessions = {"float": _session(source), "int8": _session(in_int8)}
    sparse8.set_num_threads(1)
    results = {}
    for rows in ROWS:
        inputs = {"x": _inputs(rows)}
        calls = {form: partial(each.run, ["y"], inputs) for form, each in sessions.items()}
        calls["sparse8"] = partial(network, inputs)
        rounds = [
            {name: timeit(call, number=_CALLS) / _CALLS for name, call in calls.items()}
            for _ in range(_ROUNDS)
        ]
        seconds = {name: median(each[name] for each in rounds) for name in calls}
        form = min(sessions, key=seconds.get)
        results[rows] = seconds["sparse8"], seconds[form], form
    return results
