"""A network at twice and at ten times its capacity, and a query beside the largest requests."""

import asyncio
import json
import sys
from collections import Counter
from contextlib import aclosing

import numpy as np

from benchmarks.overload import encoder, open_loop
from benchmarks.overload.closed_loop import on_the_wire
from benchmarks.overload.open_loop import ANSWERED, LATE, GrpcCaller, HttpCaller
from benchmarks.overload.servers import serving, watching
from sparse8_service.core.inference.classification import raw_bytes
from sparse8_service.process.settings import Settings
from tests.service.calls import named_request
from tests.service.grpc.calls import message_of, request_of

HEAD = ["Request", "Load"]
#: Lower than the default, so that a short run reaches the steady state.
MAX_QUEUE_SECONDS = 2
WARM_SECONDS, SECONDS = 2.5, 5
#: A gRPC call's deadline, in the times that one call takes alone.
DEADLINE_CALLS = 10
QUERY_RATE, QUERY_SECONDS = 25, 16


def rows(prefix, state):
    flags = "--grpc-port=0", f"--max-queue-seconds={MAX_QUEUE_SECONDS}"
    with serving(prefix, state, flags=flags) as server:
        found = asyncio.run(_overloaded(server))
    with serving(prefix, state) as server:
        return [*found, asyncio.run(_query_beside_the_largest(server))]


def _over_http(server, route, request):
    return HttpCaller(server.address, on_the_wire("POST", f"/v2/models/m0/{route}", **request))


def _embed(server, texts):
    return _over_http(server, "embed", {"content": json.dumps({"inputs": texts}).encode()})


def _callers(server):
    tensors, texts = encoder.tokens(8, 128), np.array(encoder.sentences(32), object)
    yield "8x128 tokens, HTTP", _over_http(server, "infer", named_request(tensors, binary=True))
    yield "8x128 tokens, gRPC", GrpcCaller(server.grpc, message_of(request_of("m0", tensors)))
    yield "32 sentences, HTTP", _embed(server, texts.tolist())
    request = request_of("m0", {"text": texts}) | {"raw_input_contents": [bytes(raw_bytes(texts))]}
    yield "32 sentences, gRPC", GrpcCaller(server.grpc, message_of(request))


async def _overloaded(server):
    found = []
    for label, caller in _callers(server):
        async with aclosing(caller):
            best = await open_loop.best_rate(caller, 3)
            caller.deadline = DEADLINE_CALLS / best
            for load in 2, 10:
                with watching(server) as seen:
                    outcomes = await open_loop.at_rate(caller, load * best, WARM_SECONDS + SECONDS)
                found.append([label, f"{load}x", _summary(outcomes, best, seen)])
                print(*found[-1], sep=": ", file=sys.stderr)
    return found


def _summary(outcomes, best, seen):
    answers = [each for each in outcomes if each.kind == ANSWERED]
    ends = [each.ended_at for each in answers if 0 <= each.ended_at - WARM_SECONDS < SECONDS]
    # From the first answer in the window to the last, unless answers stopped well before its end.
    span = max(max(ends) - min(ends), SECONDS - 2 / best) if ends else SECONDS
    useful = max(0, len(ends) - 1) / span
    slowest = max(each.ended_at - each.sent_at for each in answers)
    late = Counter(each.kind for each in outcomes)[LATE]
    return (
        f"{useful:.1f}/s ({useful / best:.0%}); slowest {slowest:.2f} s; {late} late; "
        f"probe {seen['probe']}; {seen['peak']}"
    )


async def _query_beside_the_largest(server):
    """The largest is what ends within --max-call-seconds, less a margin for noise."""
    one = _over_http(server, "infer", named_request(encoder.tokens(1, encoder.MAX_TOKENS), True))
    async with aclosing(one):
        count = int(0.7 * Settings().max_call_seconds * await open_loop.best_rate(one, 1))
    tensors = encoder.tokens(count, encoder.MAX_TOKENS)
    large = _over_http(server, "infer", named_request(tensors, binary=True))

    async def keep_sending():
        while True:
            await large()
            await asyncio.sleep(0.5)

    async with aclosing(large), aclosing(_embed(server, encoder.sentences(1))) as query:
        senders = [asyncio.create_task(keep_sending()) for _ in range(2)]
        with watching(server) as seen:
            outcomes = await open_loop.at_rate(query, QUERY_RATE, QUERY_SECONDS)
        for sender in senders:
            if sender.done():
                sender.result()
            sender.cancel()
    if any(each.kind != ANSWERED for each in outcomes):
        raise SystemExit("a query was refused")
    median, high = np.percentile([1000 * (it.ended_at - it.sent_at) for it in outcomes], [50, 99])
    return [
        "1 sentence, HTTP",
        f"{QUERY_RATE}/s, beside the largest requests",
        f"median {median:.0f} ms; 99th percentile {high:.0f} ms; "
        f"probe {seen['probe']}; {seen['peak']}",
    ]
