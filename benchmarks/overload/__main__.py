import argparse
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks import figures
from benchmarks.http.layers import random_state
from benchmarks.overload import clients
from sparse8 import formats
from sparse8_service.process.memory_limit import PROCESS_BYTES
from sparse8_service.process.settings import MiB, Settings
from tests.servers import eventually, running_server
from tests.service.calls import connect, metric, post, request_of

MAX_MEMORY = 256 * MiB
#: A label, the rows, whether binary, numbers of clients, and the seconds that each is measured.
#: The last number is at least ten times one that saturates the server.
LOADS = [
    ("1 row, binary", 1, True, (16, 32, 320), 2),
    ("64 rows, JSON", 64, False, (2, 4, 40), 3),
    ("10,000 rows, binary (31 MB)", 10_000, True, (2, 4, 40), 9),
]


@contextmanager
def serving(prefix, state, copies):
    """A server whose store has the models m0, m1 and so on."""
    with tempfile.TemporaryDirectory() as store:
        formats.write_file([state], file := Path(store, "model.safetensors"))
        for index in range(copies):
            (folder := Path(store, "models", f"m{index}")).mkdir(parents=True)
            (folder / "1.safetensors").hardlink_to(file)
        flags = "--store", store, "--threads=1", f"--max-memory={MAX_MEMORY}"
        with running_server(*flags, prefix=prefix) as server, connect(server) as server.http:
            server.address = "127.0.0.1", httpx.URL(server.url).port
            server.file_bytes = file.stat().st_size
            yield server


def watched(server, job, *arguments):
    """The job's result, and cells for the slowest probe and the server's peak memory."""
    own = Path(f"/proc/{server.process.pid}")
    (own / "clear_refs").write_text("5")  # resets the peak
    with ThreadPoolExecutor() as pool:
        running = pool.submit(job, *arguments)
        probe = clients.slowest_probe(server.address, running.done)
    peak = int(re.search(r"VmHWM:\s*(\d+)", (own / "status").read_text())[1]) * 1024
    return running.result(), f"{probe * 1000:.0f} ms", megabytes(peak)


def megabytes(size):
    return f"{size / 1e6:,.0f} MB"


def too_many_clients(prefix):
    rows = []
    with serving(prefix, random_state(768, 768, 0.9), 1) as server:
        for label, batch, binary, counts, seconds in LOADS:
            x = np.random.default_rng(0).standard_normal((batch, 768), np.float32)
            x = x if binary else x.astype(np.float64).round(3)
            post(server.http, "m0", x, binary).raise_for_status()
            request = clients.on_the_wire("POST", "/v2/models/m0/infer", **request_of(x, binary))
            runs = []
            for count in counts:
                load = server.address, request, count, seconds / 3, seconds
                runs.append(watched(server, clients.rates, *load))
                eventually(lambda: metric(server.http, "sparse8_queue_bytes") == 0)
            best = max(rates[200] for rates, *_ in runs)
            for count, (rates, *cells) in zip(counts, runs, strict=True):
                if rates.keys() - {200, 503}:
                    raise SystemExit(f"{label}: the statuses were {list(rates)}")
                answered = f"{rates[200]:,.1f}", f"{rates[200] / best:.0%}", f"{rates[503]:.1f}"
                rows.append([label, count, *answered, *cells])
    head = (
        "Request",
        "Clients",
        "Answers/s",
        "Of the best",
        "503s/s",
        "Slowest probe",
        "Peak memory",
    )
    allowed = PROCESS_BYTES + 2 * Settings().max_queue_bytes
    return f"{figures.table(head, rows)}\n\nThe sizing formula allows {megabytes(allowed)}."


def cold_models(prefix):
    def call(index):
        post(server.http, f"m{index}", np.ones(16384, np.float32), True).raise_for_status()

    with serving(prefix, random_state(16384, 16384, 0.9), 16) as server:
        with ThreadPoolExecutor(16) as pool:
            _, probe, peak = watched(server, lambda: list(pool.map(call, range(16))))
        allowed = PROCESS_BYTES + MAX_MEMORY + 4 * server.file_bytes
    return (
        "Sixteen cold 16384x16384 models, called at once under `--max-memory 256MiB`, "
        f"peak at {peak}, where the formula allows {megabytes(allowed)}. "
        f"The slowest probe takes {probe}."
    )


def first_calls(server, indices):
    started = time.perf_counter()
    for index in indices:
        post(server.http, f"m{index}", np.ones(64, np.float32), True).raise_for_status()
    return time.perf_counter() - started


def share_of_a_core(server, seconds=5):
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return f"{(sum(process.cpu_times()[:2]) - before) / seconds:.1%}"


def main():
    parser = argparse.ArgumentParser(description="Benchmark the service under overload.")
    parser.add_argument("--only", choices=["clients", "cold", "many"], help="and publish nothing")
    only = parser.parse_args().only
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("this benchmark needs two cores")
    prefix = ["taskset", "--cpu-list", str(cores[-1])]
    os.sched_setaffinity(0, cores[:1])

    parts = []
    with ExitStack() as stack:
        if only in (None, "many"):
            # This server waits through the rest, until its leases are a minute old.
            many = stack.enter_context(serving(prefix, random_state(64, 64, 0.9), 3000))
            thousand = first_calls(many, range(1000))
            total = thousand + first_calls(many, range(1000, 3000))
            called_at, soon = time.monotonic(), share_of_a_core(many)
        if only in (None, "clients"):
            parts.append(too_many_clients(prefix))
        if only in (None, "cold"):
            parts.append(cold_models(prefix))
        if only in (None, "many"):
            time.sleep(max(0, called_at + 60 - time.monotonic()))
            parts.append(
                f"A first call to each of 1,000 small models takes {thousand:.1f} s in all, and to "
                f"3,000 {total:.1f} s. Idle, those take {soon} of a core, and "
                f"{share_of_a_core(many)} a minute later, while their leases are renewed."
            )
    text = "\n\n".join([figures.measured_on("uvicorn"), *parts])
    print(text)
    if not only:
        figures.publish("guides/deployment.md", "overload", text)


if __name__ == "__main__":
    main()
