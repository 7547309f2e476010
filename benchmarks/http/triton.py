"""NVIDIA's Triton server, from the nvidia-pytriton wheel, whose only backend is the Python one."""

import json
import os
import shutil
import sys
import sysconfig
from contextlib import contextmanager
from itertools import product

import httpx
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.http import peers
from benchmarks.http.layers import PARAMETERS, save_weights

# The backend is built against NumPy 1.
PACKAGES = ["nvidia-pytriton==0.7.*", "numpy<2", "onnxruntime", "torch==2.13.0"]
OPERATORS = {"pytorch_sparse": "PyTorch sparse", "onnx_runtime_dense": "ONNX Runtime dense"}
#: Every way in which Triton serves the layer, by model name. Each case takes the fastest.
MODELS = {
    f"{operator}_{batching}": OPERATORS[operator] + (", dynamic batching" if batching else "")
    for operator, batching in product(OPERATORS, (0, 1))
}
_CONFIG = """
backend: "python"
max_batch_size: 1024
input { name: "input" data_type: TYPE_UINT8 dims: %d }
output { name: "output" data_type: TYPE_UINT8 dims: %d }
instance_group { kind: KIND_CPU }
"""


@contextmanager
def triton(prefix, scratch, state):
    environment = peers.environment("triton", PACKAGES)
    python = "{}.{}".format(*sys.version_info)
    packages = environment / f"lib/python{python}/site-packages"
    home = packages / "pytriton/tritonserver"
    backend = scratch / "backends/python"
    shutil.copytree(home / "backends/python", backend)
    shutil.copy(home / "python_backend_stubs" / python / "triton_python_backend_stub", backend)
    for name in MODELS:
        _write_model(scratch / "repository" / name, state)

    port, grpc_port = peers.free_port(), peers.free_port()
    libraries = [str(packages / "nvidia_pytriton.libs"), sysconfig.get_config_var("LIBDIR")]
    variables = {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        # The backend takes its packages from the first Python on the path.
        "PATH": os.pathsep.join([str(environment / "bin"), os.environ["PATH"]]),
        "OMP_NUM_THREADS": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    command = [
        *prefix,
        home / "bin/tritonserver",
        f"--model-repository={scratch / 'repository'}",
        f"--backend-directory={backend.parent}",
        *("--http-address=127.0.0.1", f"--http-port={port}", "--http-thread-count=1"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"),
        "--allow-metrics=false",
        "--model-load-thread-count=1",
        "--exit-timeout-secs=1",
    ]
    log_file = scratch / "triton.log"
    with peers.serving(command, port, "/v2/health/ready", log_file, variables) as server:
        server.grpc = f"127.0.0.1:{grpc_port}"
        server.version = httpx.get(f"{server.url}/v2").json()["version"]
        yield server


def _write_model(folder, state):
    operator, _, batching = folder.name.rpartition("_")
    version = folder / "1"
    version.mkdir(parents=True)
    config = _CONFIG % (state.in_features, state.out_features)
    (folder / "config.pbtxt").write_text(config + "dynamic_batching {}\n" * int(batching))
    shutil.copy(peers.HERE / "triton_model.py", version / "model.py")
    (version / "operator.json").write_text(json.dumps([operator, list(PARAMETERS.values())]))
    save_weights(version / "weights.npz", state)
    (version / "dense.onnx").write_bytes(_dense_graph(np.load(version / "weights.npz")))


def _dense_graph(saved):
    """The fused operator that ONNX Runtime turns a quantized linear layer into."""
    input_scale, input_zero_point, output_scale, output_zero_point = PARAMETERS.values()
    scales = saved["scales"]
    constants = {
        "xs": np.float32(input_scale),
        "xz": np.uint8(input_zero_point),
        "w": saved["weight"].T,
        "ws": scales,
        "wz": np.zeros(len(scales), np.int8),
        "b": np.rint(saved["bias"] / (input_scale * scales)).astype(np.int32),
        "ys": np.float32(output_scale),
        "yz": np.uint8(output_zero_point),
    }
    x, y = (helper.make_tensor_value_info(name, TensorProto.UINT8, None) for name in "xy")
    node = helper.make_node("QGemm", ["x", *constants], ["y"], domain="com.microsoft")
    tensors = [numpy_helper.from_array(np.asarray(each), name) for name, each in constants.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "linear", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
