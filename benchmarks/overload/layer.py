"""One layer under too many clients, and under too many large gRPC messages."""

import asyncio
import time

import numpy as np

from benchmarks.http.layers import random_state
from benchmarks.overload import closed_loop
from benchmarks.overload.open_loop import ANSWERED, GrpcCaller
from benchmarks.overload.servers import megabytes, memory, serving, watching
from sparse8.spec import ChainState
from tests.servers import eventually
from tests.service.calls import metric, post, request_of
from tests.service.grpc import calls as grpc_calls

HEAD = ["Request", "Clients"]
#: A label, the rows, whether binary, numbers of clients, and the seconds that each is measured.
#: The second number is ten times one that saturates the server.
LOADS = [
    ("1 row, binary", 1, True, (32, 320), 2),
    ("64 rows, JSON", 64, False, (4, 40), 3),
    ("10,000 rows, binary (31 MB)", 10_000, True, (4, 40), 9),
]


def rows(prefix):
    state = ChainState([random_state(768, 768, 0.9)])
    with serving(prefix, state, flags=["--grpc-port=0"]) as server:
        burst = _grpc_burst(server)
        return [*(row for load in LOADS for row in _too_many_clients(server, *load)), burst]


def _too_many_clients(server, label, batch, binary, counts, seconds):
    x = np.random.default_rng(0).standard_normal((batch, 768), np.float32)
    x = x if binary else x.astype(np.float64).round(3)
    post(server.http, "m0", x, binary).raise_for_status()
    request = closed_loop.on_the_wire("POST", "/v2/models/m0/infer", **request_of(x, binary))
    runs = []
    for count in counts:
        with watching(server) as seen:
            rates = closed_loop.rates(server.address, [request] * count, seconds / 3, seconds)
        if rates.keys() - {200, 503}:
            raise SystemExit(f"{label}: the statuses were {list(rates)}")
        runs.append((count, rates[200], seen))
        eventually(lambda: metric(server.http, "sparse8_queue_bytes") == 0)
    best = max(rate for _, rate, _ in runs)
    for count, rate, seen in runs:
        figure = f"{rate:,.1f}/s ({rate / best:.0%}); probe {seen['probe']}; {seen['peak']}"
        yield [label, count, figure]


def _grpc_burst(server, count=40):
    x = np.ones((16_600, 768), np.float32)
    message = grpc_calls.message_of(grpc_calls.request_of("m0", x))

    async def burst():
        callers = [GrpcCaller(server.grpc, message) for _ in range(count)]
        outcomes = await asyncio.gather(*(caller() for caller in callers))
        await asyncio.gather(*(caller.aclose() for caller in callers))
        return outcomes.count(ANSWERED)

    with watching(server) as seen:
        answered = asyncio.run(burst())
    time.sleep(2.5)
    return [
        "16,600 rows, gRPC (51 MB), once each",
        count,
        f"{answered} answered; probe {seen['probe']}; {seen['peak']}, "
        f"then {megabytes(memory(server))}",
    ]
