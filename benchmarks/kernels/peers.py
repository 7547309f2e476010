"""The contenders. Each takes a case, and gives a function from an input to a call ready to time."""

import warnings

import numpy as np
import onnxruntime
import openvino
import torch
from onnx import TensorProto, helper, numpy_helper

from benchmarks.kernels.cases import INPUT_SCALE, INPUT_ZERO_POINT, OUTPUT_ZERO_POINT

#: Static qparams that cover standard normal input.
_NORMAL_SCALE, _NORMAL_ZERO_POINT = 0.035, 128
_ONE_STREAM = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "INFERENCE_PRECISION_HINT": "f32"}

warnings.filterwarnings("ignore", module="torch|benchmarks")
onnxruntime.disable_telemetry_events()
torch.set_num_threads(1)
_OPENVINO = openvino.Core()


def ours(case):
    layer, parameters = case.layer, case.parameters
    return lambda x: lambda: layer(x, **parameters)


def _torch_packed(case, engine, pack, *block):
    torch.backends.quantized.engine = engine
    scales = torch.from_numpy(case.scales).double()
    weight = torch._make_per_channel_quantized_tensor(
        torch.from_numpy(case.weight), scales, torch.zeros(len(scales), dtype=torch.long), 0
    )
    return pack(weight, torch.from_numpy(case.bias), *block)


def _torch_static(case, packed, op):
    def bind(x):
        q = torch._make_per_tensor_quantized_tensor(
            torch.from_numpy(x), INPUT_SCALE, INPUT_ZERO_POINT
        )
        return lambda: op(q, packed, case.output_scale, OUTPUT_ZERO_POINT)

    return bind


def torch_sparse(case):
    packed = _torch_packed(case, "fbgemm", torch.ops.sparse.qlinear_prepack, *case.block)
    return _torch_static(case, packed, torch.ops.sparse.qlinear)


def torch_dense(case, engine, dynamic=False, gelu=False):
    packed = _torch_packed(case, engine, torch.ops.quantized.linear_prepack)
    if not dynamic:
        return _torch_static(case, packed, torch.ops.quantized.linear)

    def bind(x):
        tensor, op = torch.from_numpy(x), torch.ops.quantized.linear_dynamic
        if gelu:
            return lambda: torch.ops.aten.gelu_(op(tensor, packed, True))
        return lambda: op(tensor, packed, True)

    return bind


def _onnx_model(case, nodes, constants, kind):
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("x", kind, ["rows", case.shape[1]])],
        [helper.make_tensor_value_info(nodes[-1].output[0], kind, ["rows", case.shape[0]])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def _seven_bit_weights(case):
    """As a quantizer's reduce_range gives them: without VNNI, eight bits saturate."""
    zeros = np.zeros(len(case.scales), np.int8)
    return {"w": np.rint(case.weight.T / 2).astype(np.int8), "ws": 2 * case.scales, "wz": zeros}


def onnx_dense(case, dynamic=False, gelu=False):
    """The fused operators that ONNX Runtime turns a quantized linear layer into."""
    if dynamic:
        operator, kind = "DynamicQuantizeMatMul", TensorProto.FLOAT
        constants = _seven_bit_weights(case) | {"b": case.bias}
    else:
        operator, kind = "QGemm", TensorProto.UINT8
        constants = {
            "xs": np.float32(INPUT_SCALE),
            "xz": np.uint8(INPUT_ZERO_POINT),
            "w": case.weight.T,
            "ws": case.scales,
            "wz": np.zeros(len(case.scales), np.int8),
            "b": np.rint(case.bias / (INPUT_SCALE * case.scales)).astype(np.int32),
            "ys": np.float32(case.output_scale),
            "yz": np.uint8(OUTPUT_ZERO_POINT),
        }
    nodes = [helper.make_node(operator, ["x", *constants], ["y"], domain="com.microsoft")]
    if gelu:
        nodes.append(helper.make_node("Gelu", ["y"], ["activated"], domain="com.microsoft"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        _onnx_model(case, nodes, constants, kind), options, ["CPUExecutionProvider"]
    )
    names = list(nodes[-1].output)
    return lambda x: lambda: session.run(names, {"x": x})[0]


def openvino_dense(case, gelu=False):
    """Float in and out, at its best: static qparams, a fixed shape, and tensors bound beforehand.

    It fuses the bias and GELU into the multiply.
    """
    qparams = {"xs": np.float32(_NORMAL_SCALE), "xz": np.uint8(_NORMAL_ZERO_POINT)}
    weights = _seven_bit_weights(case)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", *qparams], ["q"]),
        helper.make_node("DequantizeLinear", ["q", *qparams], ["real_x"]),
        helper.make_node("DequantizeLinear", [*weights], ["real_w"], axis=1),
        helper.make_node("MatMul", ["real_x", "real_w"], ["product"]),
        helper.make_node("Add", ["product", "b"], ["y"]),
        *([helper.make_node("Gelu", ["y"], ["activated"])] if gelu else []),
    ]
    model = _OPENVINO.read_model(
        _onnx_model(case, nodes, qparams | weights | {"b": case.bias}, TensorProto.FLOAT)
    )

    def bind(x):
        model.reshape(list(x.shape))
        request = _OPENVINO.compile_model(model, "CPU", _ONE_STREAM).create_infer_request()
        request.set_input_tensor(openvino.Tensor(x, shared_memory=True))
        # The base class's method skips the Python layer that would convert inputs and outputs.
        infer = super(type(request), request).infer
        return lambda: next(iter(infer({}, True, False).values()))

    return bind


def dense_peers(case, dynamic=False, gelu=False):
    peers = {
        "FBGEMM": torch_dense(case, "fbgemm", dynamic, gelu),
        "oneDNN": torch_dense(case, "onednn", dynamic, gelu),
        "ONNX Runtime": onnx_dense(case, dynamic, gelu),
    }
    return peers | ({"OpenVINO": openvino_dense(case, gelu)} if dynamic else {})


def as_array(result):
    if isinstance(result, torch.Tensor):
        return (result.int_repr() if result.is_quantized else result).numpy()
    return result
