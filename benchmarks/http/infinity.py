"""Infinity, from PyPI, on its fastest engine: ONNX Runtime with a fused int8 graph."""

from contextlib import contextmanager

from transformers import AutoConfig, AutoTokenizer

from benchmarks.http import peers
from benchmarks.models.engines import onnx_runtime_int8

VERSION = "0.0.78"
PACKAGES = [f"infinity-emb[server,torch,optimum]=={VERSION}", "torch==2.13.0"]
#: Larger batches lose more to padding than they gain.
BATCH_SIZE = 4
_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    # Or ONNX Runtime starts a thread for each of the machine's cores.
    "ORT_INTRA_OP_NUM_THREADS": "1",
    "ORT_INTER_OP_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


@contextmanager
def infinity(prefix, scratch, case):
    folder = scratch / "infinity"
    AutoConfig.from_pretrained(case.hub_id).save_pretrained(folder)
    AutoTokenizer.from_pretrained(case.hub_id).save_pretrained(folder)
    graph = onnx_runtime_int8(case.model, fused=True)
    (folder / "model_quantized.onnx").symlink_to(graph.resolve())

    port = peers.free_port()
    command = [
        *prefix,
        *("env", f"--chdir={folder}"),  # it finds a local graph only in the current folder
        *(peers.environment("infinity", PACKAGES) / "bin/infinity_emb", "v2"),
        *("--model-id=.", f"--served-model-name={case.model}", "--pooling-method=mean"),
        *("--engine=optimum", "--device=cpu", f"--batch-size={BATCH_SIZE}"),
        "--onnx-disable-optimize",  # the graph is fused already
        "--no-model-warmup",
        *("--host=127.0.0.1", f"--port={port}", "--url-prefix=/v1"),
        "--log-level=warning",  # no access log
    ]
    with peers.serving(command, port, "/health", scratch / "infinity.log", _VARIABLES) as server:
        server.title = f"Infinity {VERSION}"
        yield server
