"""The layer as a model of Triton's Python backend. This runs in Triton's own environment."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

HERE = Path(__file__).parent


def pytorch_sparse(pairs):
    import torch

    torch.set_num_threads(1)
    torch.backends.quantized.engine = "fbgemm"
    saved = np.load(HERE / "weights.npz")
    weight, scales, bias = (torch.from_numpy(saved[key]) for key in ("weight", "scales", "bias"))
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    weight = torch._make_per_channel_quantized_tensor(weight, scales.double(), zero_points, 0)
    packed = torch.ops.sparse.qlinear_prepack(weight, bias, 1, 4)

    def run(x):
        x = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x), *pairs[:2])
        return torch.ops.sparse.qlinear(x, packed, *pairs[2:]).int_repr().numpy()

    return run


def onnx_runtime_dense(_):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(HERE / "dense.onnx", options, ["CPUExecutionProvider"])
    return lambda x: session.run(["y"], {"x": x})[0]


class TritonPythonModel:
    def initialize(self, _):
        operator, pairs = json.loads((HERE / "operator.json").read_text())
        self._run = globals()[operator](pairs)

    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        y = self._run(inputs[0] if len(inputs) == 1 else np.concatenate(inputs))
        responses, start = [], 0
        for x in inputs:
            output = triton.Tensor("output", y[start : start + len(x)])
            responses.append(triton.InferenceResponse([output]))
            start += len(x)
        return responses
