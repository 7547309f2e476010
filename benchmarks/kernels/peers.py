"""The contenders. Each takes a case and an input, and gives a call that is ready to time."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import sparse8

INPUT_SCALE, INPUT_ZERO_POINT, OUTPUT_ZERO_POINT = 0.02, 60, 128

warnings.filterwarnings("ignore", module="torch|benchmarks")
onnxruntime.disable_telemetry_events()
torch.set_num_threads(1)


@dataclass
class Case:
    """A layer of random blocks whose weights are uniform over -127 to 127."""

    shape: tuple[int, int]
    sparsity: float
    block: tuple[int, int] = (1, 4)

    def __post_init__(self):
        rng = np.random.default_rng(0)
        (rows, columns), (height, width) = self.shape, self.block
        kept = rng.random((-(-rows // height), -(-columns // width))) >= self.sparsity
        kept = kept.repeat(height, 0).repeat(width, 1)[:rows, :columns]
        self.weight = rng.integers(-127, 128, self.shape, np.int8) * kept
        self.stored = int(kept.sum())
        self.scales = rng.uniform(0.005, 0.01, rows).astype(np.float32)
        self.bias = rng.normal(size=rows).astype(np.float32)
        # About 40 output steps to a standard deviation, so that few outputs clip.
        self.output_scale = float(np.float32(0.01 * np.sqrt(self.stored / rows)))

    @cached_property
    def layer(self):
        return sparse8.SparseLinear.from_dense(self.weight, self.scales, 0, self.bias, self.block)

    @cached_property
    def parameters(self):
        return {
            "input_scale": INPUT_SCALE,
            "input_zero_point": INPUT_ZERO_POINT,
            "output_scale": self.output_scale,
            "output_zero_point": OUTPUT_ZERO_POINT,
        }

    def torch_packed(self, engine, pack, *block):
        torch.backends.quantized.engine = engine
        scales = torch.from_numpy(self.scales).double()
        weight = torch._make_per_channel_quantized_tensor(
            torch.from_numpy(self.weight), scales, torch.zeros(len(scales), dtype=torch.long), 0
        )
        return pack(weight, torch.from_numpy(self.bias), *block)


def ours(case, dynamic=False):
    layer, parameters = case.layer, {} if dynamic else case.parameters
    return lambda x: lambda: layer(x, **parameters)


def _torch_static(case, packed, op):
    def bind(x):
        q = torch._make_per_tensor_quantized_tensor(
            torch.from_numpy(x), INPUT_SCALE, INPUT_ZERO_POINT
        )
        return lambda: op(q, packed, case.output_scale, OUTPUT_ZERO_POINT)

    return bind


def torch_sparse(case):
    packed = case.torch_packed("fbgemm", torch.ops.sparse.qlinear_prepack, *case.block)
    return _torch_static(case, packed, torch.ops.sparse.qlinear)


def torch_dense(case, engine, dynamic=False):
    packed = case.torch_packed(engine, torch.ops.quantized.linear_prepack)
    if not dynamic:
        return _torch_static(case, packed, torch.ops.quantized.linear)

    def bind(x):
        tensor, op = torch.from_numpy(x), torch.ops.quantized.linear_dynamic
        return lambda: op(tensor, packed, True)

    return bind


def onnx_dense(case, dynamic=False):
    """The fused operators that ONNX Runtime turns a quantized linear layer into."""
    constants = {"w": case.weight.T, "ws": case.scales, "wz": np.zeros(len(case.scales), np.int8)}
    if dynamic:
        operator, kind = "DynamicQuantizeMatMul", TensorProto.FLOAT
        # Seven-bit weights, as its quantizer's reduce_range gives: without VNNI, eight saturate.
        halved = np.rint(case.weight.T / 2).astype(np.int8)
        constants |= {"w": halved, "ws": 2 * case.scales, "b": case.bias}
    else:
        operator, kind = "QGemm", TensorProto.UINT8
        constants = {
            "xs": np.float32(INPUT_SCALE),
            "xz": np.uint8(INPUT_ZERO_POINT),
            **constants,
            "b": np.rint(case.bias / (INPUT_SCALE * case.scales)).astype(np.int32),
            "ys": np.float32(case.output_scale),
            "yz": np.uint8(OUTPUT_ZERO_POINT),
        }
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *constants], ["y"], domain="com.microsoft")],
        "linear",
        [helper.make_tensor_value_info("x", kind, ["rows", case.shape[1]])],
        [helper.make_tensor_value_info("y", kind, ["rows", case.shape[0]])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda x: lambda: session.run(["y"], {"x": x})[0]


def dense_peers(case, dynamic=False):
    return {
        "FBGEMM": torch_dense(case, "fbgemm", dynamic),
        "oneDNN": torch_dense(case, "onednn", dynamic),
        "ONNX Runtime": onnx_dense(case, dynamic),
    }


def as_array(result):
    if isinstance(result, torch.Tensor):
        return (result.int_repr() if result.is_quantized else result).numpy()
    return result
