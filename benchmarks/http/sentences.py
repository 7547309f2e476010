"""What dynamic batching recovers: 32 clients of one sentence each, beside one batch of the 32."""

import json
import os
from statistics import median
from time import perf_counter

import numpy as np

import sparse8
from benchmarks.overload import closed_loop, encoder
from benchmarks.overload.servers import serving

HEAD = ["Texts a second"]


def report(prefix, seconds, rounds):
    state, texts = encoder.encoder(), encoder.sentences(32)
    model = sparse8.TextModel(state)
    sparse8.set_num_threads(1)
    bodies = [json.dumps({"inputs": text}).encode() for text in texts]
    requests = [closed_loop.on_the_wire("POST", "/embed", body) for body in bodies]
    served, direct = [], []
    with serving(prefix, state) as server:
        answer = server.http.post("/embed", content=bodies[0]).raise_for_status().json()
        if not np.array_equal(np.float32(answer[0]), model.embed(texts)[0]):
            raise SystemExit("the server's answer differs from the library's")
        for _ in range(rounds):
            served.append(closed_loop.rates(server.address, requests, 0.5, seconds)[200])
            direct.append(_library_rate(model, texts, server.process.pid, seconds))
    return [
        ["The library, one batch", f"{median(direct):,.0f}/s"],
        [
            "The server, 32 clients",
            f"{median(served):,.0f}/s ({median(served) / median(direct):.0%})",
        ],
    ]


def _library_rate(model, texts, server_id, seconds):
    own_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(server_id))
    try:
        count, start = 0, perf_counter()
        while (elapsed := perf_counter() - start) < seconds:
            count += len(model.embed(texts))
        return count / elapsed
    finally:
        os.sched_setaffinity(0, own_cores)
