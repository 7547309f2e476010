"""A server on a core of its own, and what is watched while it is under load."""

import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.overload import closed_loop
from sparse8 import formats
from sparse8_service.process.settings import MiB
from tests.servers import running_server
from tests.service.calls import connect

MAX_MEMORY = 256 * MiB


@contextmanager
def serving(prefix, state, copies=1, flags=()):
    """A server whose store has the models m0, m1 and so on."""
    with tempfile.TemporaryDirectory() as store:
        formats.write_file(state, file := Path(store, "model.safetensors"))
        for index in range(copies):
            (folder := Path(store, "models", f"m{index}")).mkdir(parents=True)
            (folder / "1.safetensors").hardlink_to(file)
        flags = "--store", store, "--threads=1", f"--max-memory={MAX_MEMORY}", *flags
        with running_server(*flags, prefix=prefix) as server, connect(server) as server.http:
            server.address = "127.0.0.1", httpx.URL(server.url).port
            server.file_bytes = file.stat().st_size
            yield server


@contextmanager
def watching(server):
    """Gives a dict that then has the slowest probe and the server's peak memory, as text."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    seen, is_done = {}, False
    with ThreadPoolExecutor() as pool:
        probe = pool.submit(closed_loop.slowest_probe, server.address, lambda: is_done)
        try:
            yield seen
        finally:
            is_done = True
    seen["probe"] = f"{probe.result() * 1000:.0f} ms"
    seen["peak"] = megabytes(memory(server, "VmHWM"))


def memory(server, field="VmRSS"):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def megabytes(size):
    return f"{size / 1e6:,.0f} MB"
