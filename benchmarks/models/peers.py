"""The contenders. Each is a function from inputs by name to outputs."""

import onnxruntime
import openvino

from benchmarks.models import zoo

OPENVINO = "OpenVINO"
onnxruntime.disable_telemetry_events()


def onnx_runtime(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def open_vino(path):
    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)


def all_peers(model, sparsity):
    """On one thread. All have the same int8 weights."""
    path = zoo.quantized(model, sparsity, attention="eager")
    return {
        "ONNX Runtime": onnx_runtime(path),
        "ONNX Runtime, fused after": onnx_runtime(
            zoo.with_fusions(model, path).SerializeToString()
        ),
        "ONNX Runtime, fused before": onnx_runtime(zoo.fused(model, sparsity)),
        OPENVINO: open_vino(path),
    }
