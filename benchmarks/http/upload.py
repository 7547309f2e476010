"""The slowest liveness probe, and the peak of memory, while a body of 100 MB is uploaded."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

from benchmarks.http.layers import random_state
from sparse8 import formats
from tests.servers import running_server

HEAD = ["Upload"]
# At 4096 inputs and 50% sparsity, these make about 100 MB.
OUT_FEATURES = {"safetensors": 24_600, "json": 10_600}


def resident_bytes(server):
    """The server's memory and its children's. A child that has yet to exec has none of its own."""
    total = server.memory_info().rss
    for child in server.children():
        with suppress(psutil.NoSuchProcess):
            if "sparse8_service.process.child" in child.cmdline():
                total += child.memory_info().rss
    return total


def slowest_probe(url, upload):
    slowest = 0
    with httpx.Client(timeout=60) as client:
        while not upload.done():
            started = time.perf_counter()
            client.get(f"{url}/v2/health/live").raise_for_status()
            slowest = max(slowest, time.perf_counter() - started)
            time.sleep(0.01)
    return slowest


def measure(prefix, format, body):
    with running_server("--threads", 1, prefix=prefix) as server, ThreadPoolExecutor() as pool:
        process = psutil.Process(server.process.pid)
        peak = before = resident_bytes(process)
        url = f"{server.url}/v2/models/large?format={format}"
        # In pieces, so that copying the body doesn't hold up this process's own probes.
        pieces = (body[start : start + 2**20] for start in range(0, len(body), 2**20))
        started = time.perf_counter()
        upload = pool.submit(httpx.put, url, content=pieces, timeout=120)
        probe = pool.submit(slowest_probe, server.url, upload)
        while not upload.done():
            peak = max(peak, resident_bytes(process))
            time.sleep(0.003)
        upload.result().raise_for_status()
        return time.perf_counter() - started, probe.result(), peak - before


def report(prefix):
    rows = []
    for format, out_features in OUT_FEATURES.items():
        body = formats.write([random_state(out_features, 4096, 0.5)], format)
        seconds, probe, peak = measure(prefix, format, body)
        label = f"{len(body) / 1e6:.0f} MB, {format}"
        figure = f"{seconds:.1f} s; probe {probe * 1000:.0f} ms; memory {peak / len(body):.1f}x"
        rows.append([label, figure])
    return rows
