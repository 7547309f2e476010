"""Requests a second, and latency at a fixed rate, for a 3072x768 layer at 90% sparsity."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import httpx
import numpy as np

from benchmarks.http import peers, triton
from benchmarks.http.layers import PARAMETERS, random_state
from benchmarks.http.loads import GrpcLoad, HttpLoad, Load, milliseconds
from sparse8 import formats
from tests import reference
from tests.servers import running_server

NAME = "ffn"
#: Requests a second for the latencies, by batch: well within what every server can take.
FIXED_RATES = {1: 500, 64: 200}
RATES_HEAD, LATENCIES_HEAD = ["Request", "Against"], ["Request", "Server"]
LATENCY_SECONDS, LATENCY_CONNECTIONS = 2, 4


@dataclass
class Match:
    """Both sides get the same tensor in the same form."""

    request: str
    ours: Load
    peer: str
    theirs: Load
    fixed_rate: int | None = None
    peer_settings: str = ""


def report(prefix, seconds, rounds, connections):
    """The rows of the two tables."""
    state = random_state(3072, 768, 0.9)
    with (
        tempfile.TemporaryDirectory() as folder,
        triton.triton(prefix, scratch := _made(Path(folder, "triton")), state) as nvidia,
        peers.mlserver(prefix, _made(Path(folder, "mlserver")), NAME, state) as mlserver,
        peers.empty_route(prefix, scratch) as empty,
        running_server("--threads=1", "--grpc-port=0", prefix=prefix) as ours,
    ):
        document = formats.write([state], "json")
        httpx.put(f"{ours.url}/v2/models/{NAME}", content=document, timeout=60).raise_for_status()

        def trial(load):
            return load.rate(scratch, 1, connections)

        matches = [
            match
            for rows in FIXED_RATES
            for match in _matches(state, rows, ours, nvidia, mlserver, trial)
        ]
        one_row = matches[0]
        nothing = HttpLoad(f"{empty.url}/", one_row.ours.body, one_row.ours.headers)
        matches.append(Match(one_row.request, one_row.ours, "an empty FastAPI route", nothing))

        rates = {load: [] for match in matches for load in (match.ours, match.theirs)}
        waits = {load: [] for load in rates}
        for _ in range(rounds):
            for load, found in rates.items():
                found.append(load.rate(scratch, seconds, connections))
            for match in matches:
                for load in (match.ours, match.theirs) if match.fixed_rate else ():
                    pace = match.fixed_rate, LATENCY_SECONDS, LATENCY_CONNECTIONS
                    waits[load].extend(load.latencies(*pace))
    return _rates(matches, rates), _latencies(matches, waits)


def _made(folder):
    folder.mkdir()
    return folder


def _matches(state, rows, ours, nvidia, mlserver, trial):
    # PyTorch is exact only up to 127.
    x = np.random.default_rng(rows).integers(0, 128, (rows, 768), np.uint8)
    expected = reference.call(state.to_fields(), x, **PARAMETERS).ravel().astype(int)

    def checked(load, tolerance=0):
        if np.abs(load.answer() - expected).max() > tolerance:
            raise SystemExit(f"an answer at batch {rows} is wrong")
        return load

    for form, make in ("HTTP, binary", HttpLoad.of), ("gRPC, raw", GrpcLoad):
        # ONNX Runtime rounds the bias, so it may be one step off.
        ways = {how: checked(make(nvidia, model, x, {}), 1) for model, how in triton.MODELS.items()}
        best = max(ways, key=lambda how: trial(ways[how]))
        own, peer = checked(make(ours, NAME, x, PARAMETERS)), f"Triton {nvidia.version}"
        yield Match(f"batch {rows}, {form}", own, peer, ways[best], FIXED_RATES[rows], f"; {best}")
    own, theirs = (
        checked(HttpLoad.of(server, NAME, x, PARAMETERS, binary=False))
        for server in (ours, mlserver)
    )
    yield Match(f"batch {rows}, HTTP, JSON", own, "MLServer, PyTorch sparse", theirs)


def _rates(matches, rates):
    rows = []
    for match in matches:
        ours, theirs = median(rates[match.ours]), median(rates[match.theirs])
        figure = f"{ours:,.0f}/s ({ours / theirs:.2f}x)"
        rows.append([match.request, match.peer, figure + match.peer_settings])
    return rows


def _latencies(matches, waits):
    return [
        [f"{match.request}, {match.fixed_rate}/s", server, milliseconds(waits[load])]
        for match in matches
        if match.fixed_rate
        for server, load in (("sparse8", match.ours), ("Triton", match.theirs))
    ]
