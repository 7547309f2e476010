"""Thirty-two clients that each send one sentence to MiniLM: sparse8, Infinity and llama.cpp."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import sparse8
from benchmarks.http.infinity import infinity
from benchmarks.http.llama_cpp import llama_cpp
from benchmarks.http.loads import EmbeddingsLoad, milliseconds
from benchmarks.models import engines, workloads
from benchmarks.models.cases import CASES, compressed
from tests.servers import running_server

CASE = CASES["minilm"]
CLIENTS = 32
#: Requests a second for the latencies: within what every server can take.
FIXED_RATE = 40
#: Under this cosine with the float model, on any text, a server is not running the same model.
MIN_COSINE = 0.97
HEAD = ["Figure", "Server"]
OURS = "sparse8"


def report(prefix, seconds, rounds):
    texts = workloads.timed()["32 sentences"]
    expected = engines.float_model(CASE)(workloads.tokenize(CASE.hub_id, texts))
    sparse8.set_num_threads(1)
    library = sparse8.load(compressed(CASE))
    library.embed(texts)

    with _servers(prefix) as (servers, scratch):
        loads = {name: EmbeddingsLoad(each, CASE.model, texts) for name, each in servers.items()}
        cosines = {name: _cosine(name, load.embeddings(), expected) for name, load in loads.items()}
        rates, waits = {name: [] for name in loads}, {name: [] for name in loads}
        direct, cores = [], os.sched_getaffinity(servers[OURS].process.pid)
        for _ in range(rounds):
            direct.append(_library_rate(library, texts, cores, seconds))
            for name, load in loads.items():
                rates[name].append(load.rate(scratch, 2 * seconds, CLIENTS))
            for name, load in loads.items():
                waits[name].extend(load.latencies(FIXED_RATE, 3 * seconds, CLIENTS))
        for name, server in servers.items():
            _check_cores(name, server, cores)
    return _rows(
        {name: median(each) for name, each in rates.items()}, median(direct), waits, cosines
    )


@contextmanager
def _servers(prefix):
    model = f"--model={CASE.model}={compressed(CASE)}"
    with (
        tempfile.TemporaryDirectory() as folder,
        infinity(prefix, scratch := Path(folder), CASE) as first,
        llama_cpp(prefix, scratch, CASE, CLIENTS) as second,
        running_server("--threads=1", model, prefix=prefix) as ours,
    ):
        yield {OURS: ours, first.title: first, second.title: second}, scratch


def _cosine(name, embeddings, expected):
    cosines = (embeddings * expected).sum(axis=1) / np.linalg.norm(embeddings, axis=1)
    if not cosines.min() >= MIN_COSINE:
        raise SystemExit(f"{name} has a cosine of {cosines.min():.3f} with the float model")
    return cosines.mean()


def _check_cores(name, server, cores):
    """A runtime may pin its threads itself, and so leave the core that it was given."""
    for thread in Path(f"/proc/{server.process.pid}/task").iterdir():
        if os.sched_getaffinity(int(thread.name)) != cores:
            raise SystemExit(f"a thread of {name} ran on another core")


def _library_rate(model, texts, cores, seconds):
    own_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        count, start = 0, perf_counter()
        while (elapsed := perf_counter() - start) < seconds:
            count += len(model.embed(texts))
        return count / elapsed
    finally:
        os.sched_setaffinity(0, own_cores)


def _rows(rates, library_rate, waits, cosines):
    ours = rates[OURS]
    speeds = {name: f"{rate:,.0f} ({ours / rate:.2f}x)" for name, rate in rates.items()}
    speeds[OURS] = f"{ours:,.0f}"
    speeds["sparse8's library, one batch"] = f"{library_rate:,.0f} ({ours / library_rate:.0%})"
    figures = {
        "Texts a second": speeds,
        f"Latency at {FIXED_RATE}/s": {name: milliseconds(each) for name, each in waits.items()},
        "Cosine": {name: f"{cosine:.4f}" for name, cosine in cosines.items()},
    }
    return [[figure, *cell] for figure, cells in figures.items() for cell in cells.items()]
