"""The servers that sparse8 is measured against, each set up to be as fast as it can."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx

from benchmarks.http.layers import save_weights
from tests.servers import eventually

HERE = Path(__file__).parent
# MLServer needs an old FastAPI.
MLSERVER_PACKAGES = ["mlserver==1.7.*", "httptools", "torch==2.13.0"]


def empty_route(prefix, scratch):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "benchmarks.http.empty_route:app"]
    options = [f"--port={port}", "--no-access-log", "--no-proxy-headers", "--no-server-header"]
    return serving([*prefix, *command, *options], port, "/", scratch / "empty.log")


def mlserver(prefix, scratch, name, state):
    port = free_port()
    weights = scratch / "weights.npz"
    save_weights(weights, state)
    shutil.copy(HERE / "mlserver_model.py", scratch)
    settings = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": free_port(),
        "parallel_workers": 0,  # in process
        "debug": False,  # no access log
        "metrics_endpoint": None,
        "metrics_dir": str(scratch / "metrics"),
        "environments_dir": str(scratch / "environments"),
    }
    model = {
        "name": name,
        "implementation": "mlserver_model.SparseLinear",
        "parameters": {"uri": str(weights)},
    }
    (scratch / "settings.json").write_text(json.dumps(settings))
    (scratch / "model-settings.json").write_text(json.dumps(model))
    command = [
        *prefix,
        environment("mlserver", MLSERVER_PACKAGES) / "bin/mlserver",
        "start",
        scratch,
    ]
    return serving(command, port, f"/v2/models/{name}/ready", scratch / "mlserver.log")


def environment(name, packages):
    """A virtual environment for a peer whose needs clash with ours."""
    folder = HERE.parents[1] / f".venv-{name}"
    stamp = folder / "ready"
    if not stamp.exists() or stamp.read_text().split() != packages:
        print(f"Installing {name} in {folder.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [folder / "bin/pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *packages], check=True)
        stamp.write_text("\n".join(packages))
    return folder.resolve()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port, probe, log_file, variables=None):
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None, log_file.read_text()
        try:
            return httpx.get(url + probe).is_success
        except httpx.TransportError:
            return False

    with log_file.open("w") as log:
        env = os.environ | (variables or {})
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    with process:
        try:
            eventually(is_ready, 120)
            yield SimpleNamespace(url=url, process=process)
        finally:
            process.terminate()  # Triton ends its backends, and frees their shared memory
            try:
                process.wait(30)
            finally:
                process.kill()
