"""The servers that sparse8 is measured against, each set up to be as fast as it can."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np

from tests import reference
from tests.servers import eventually

HERE = Path(__file__).parent
# MLServer needs an old FastAPI, so it has an environment of its own.
MLSERVER_ENVIRONMENT = HERE.parents[1] / ".venv-mlserver"
MLSERVER_PACKAGES = ["mlserver==1.7.*", "httptools", "torch==2.13.0"]


def empty_route(prefix, scratch):
    port = _free_port()
    command = [sys.executable, "-m", "uvicorn", "benchmarks.http.empty_route:app"]
    options = [f"--port={port}", "--no-access-log", "--no-proxy-headers", "--no-server-header"]
    return _serving([*prefix, *command, *options], port, "/", scratch / "empty.log")


def mlserver(prefix, scratch, name, state):
    port = _free_port()
    weights = scratch / "weights.npz"
    weight = reference.dense(state.to_fields())
    np.savez(weights, weight=weight, scales=state.weight_scales, bias=state.bias)
    shutil.copy(HERE / "mlserver_model.py", scratch)
    settings = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": _free_port(),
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
    command = [*prefix, _install_mlserver(), "start", scratch]
    return _serving(command, port, f"/v2/models/{name}/ready", scratch / "mlserver.log")


def _install_mlserver():
    programs, stamp = MLSERVER_ENVIRONMENT / "bin", MLSERVER_ENVIRONMENT / "ready"
    if not stamp.exists() or stamp.read_text().split() != MLSERVER_PACKAGES:
        print(f"Installing MLServer in {MLSERVER_ENVIRONMENT.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", MLSERVER_ENVIRONMENT], check=True)
        subprocess.run([programs / "pip", "install", "--quiet", *MLSERVER_PACKAGES], check=True)
        stamp.write_text("\n".join(MLSERVER_PACKAGES))
    return programs / "mlserver"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _serving(command, port, probe, log_file):
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None, log_file.read_text()
        try:
            return httpx.get(url + probe).is_success
        except httpx.TransportError:
            return False

    with log_file.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            eventually(is_ready, 120)
            yield SimpleNamespace(url=url, process=process)
        finally:
            process.kill()
