"""Real `sparse8 serve` processes, on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMAND = [str(Path(sys.executable).with_name("sparse8")), "serve"]
# These choose how kernels are built; any other SPARSE8_ variable would configure the server.
KERNEL_VARIABLES = ("SPARSE8_CACHE_DIR", "SPARSE8_ISA", "SPARSE8_PREBUILT")


@dataclass
class Server:
    process: subprocess.Popen
    store: str
    log_file: Path
    url: str = ""
    grpc: str | None = None

    def output(self):
        """Everything that the server has printed and logged."""
        return self.log_file.read_text()

    def events(self):
        lines = self.output().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]


def eventually(condition, seconds=60):
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def clean_environment():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SPARSE8_") or name in KERNEL_VARIABLES
    }


def with_patch(code):
    """A `prefix` that runs `code` in the server's process first."""
    rest = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return [sys.executable, "-c", f"{code}\n{rest}"]


@contextmanager
def running_server(*flags, env=None, prefix=()):
    """A ready server on a free port with a temporary store, unless `flags` or `env` say otherwise.

    `prefix` is a command to run it under, which must replace itself with the server.
    """
    with tempfile.TemporaryDirectory(prefix="sparse8-") as scratch:
        flags = [str(flag) for flag in flags]
        defaults = {"SPARSE8_PORT": "0", "SPARSE8_STORE": f"{scratch}/store"}
        env = clean_environment() | defaults | (env or {})
        store = flags[flags.index("--store") + 1] if "--store" in flags else env["SPARSE8_STORE"]
        log_file = Path(scratch, "log")
        with log_file.open("w") as log:
            process = subprocess.Popen([*prefix, *COMMAND, *flags], env=env, stdout=log, stderr=log)
        server = Server(process, store, log_file)

        def announcement():
            assert process.poll() is None, f"the server ended:\n{server.output()}"
            return next((each for each in server.events() if each["event"] == "ready"), None)

        try:
            ready = eventually(announcement, 280)
            server.url = ready["url"].replace("0.0.0.0", "127.0.0.1")
            server.grpc = ready.get("grpc")
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
                process.wait()


@pytest.fixture(scope="session")
def server():
    """One server for the whole session, with gRPC and the defaults; use names of your own."""
    with running_server("--grpc-port=0") as running:
        yield running
