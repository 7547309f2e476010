"""llama.cpp's server, from conda-forge."""

import subprocess
import sys
from contextlib import contextmanager

from benchmarks.http import bert_gguf, peers
from benchmarks.models import zoo

BUILD = 9222
#: Two slots are slower, eight no faster, and sixteen slower again.
SLOTS = 4


@contextmanager
def llama_cpp(prefix, scratch, case, connections):
    # Float weights: this build has no AVX kernels of its own, so its fastest products are MKL's.
    model = zoo.cached(case.model, lambda path: bert_gguf.write(case.hub_id, path), ".gguf")
    port = peers.free_port()
    command = [
        *prefix,
        *(_installed(), "--model", model, "--embeddings"),
        *("--threads", "1", "--parallel", str(SLOTS)),
        *("--threads-http", str(connections + 2)),  # a connection holds a thread
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--cache-ram", "0", "--offline", "--no-ui"),
        *("--verbosity", "1"),  # errors alone
    ]
    variables = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with peers.serving(command, port, "/health", scratch / "llama-cpp.log", variables) as server:
        server.title = f"llama.cpp b{BUILD}"
        yield server


def _installed():
    folder = peers.HERE.parents[1] / ".venv-llama-cpp"
    if not any(folder.glob(f"conda-meta/llama.cpp-{BUILD}-*")):
        print(f"Installing llama.cpp in {folder.name}", file=sys.stderr)
        create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge"]
        subprocess.run([*create, f"--prefix={folder}", f"llama.cpp={BUILD}=cpu*"], check=True)
    return folder / "bin/llama-server"
