"""Models are replaced on either of two replicas while both are being called."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.deployed import free_port
from tests.service.calls import JSON_LENGTH, ask, output_of
from tests.soak.serving import forked_server, put_marked

NAMES, SWAPS_EACH = [f"m{number}" for number in range(10)], 50
NETWORK_SHARE = 0.1
CALLERS = 2


def test_swaps(tmp_path):
    """Version n answers n. No call gets an error, or a version that has been replaced."""
    answered, done = dict.fromkeys(NAMES, 1), threading.Event()

    def check(http, name):
        oldest = answered[name]
        response = ask(http, name)
        (mark,) = output_of(response)
        header = json.loads(response.content[: int(response.headers[JSON_LENGTH])])
        assert mark == int(header["model_version"]) >= oldest

    def swap(name):
        rng, networks = random.Random(name), 0
        for version in range(2, 2 + SWAPS_EACH):
            network = rng.random() < NETWORK_SHARE
            networks += network
            assert put_marked(rng.choice(replicas), name, version, network=network) == version
            answered[name] = version
            for http in replicas:
                check(http, name)
        return networks

    def call(seed):
        rng, calls = random.Random(seed), 0
        while not done.wait(0.01):
            check(rng.choice(replicas), rng.choice(NAMES))
            calls += 1
        return calls

    with (
        forked_server(tmp_path, free_port()) as (_, first),
        forked_server(tmp_path, free_port()) as (_, second),
        ThreadPoolExecutor(len(NAMES) + CALLERS) as pool,
    ):
        replicas = first, second
        for name in NAMES:
            put_marked(first, name, 1)
        callers = [pool.submit(call, seed) for seed in range(CALLERS)]
        try:
            networks = sum(pool.map(swap, NAMES))
        finally:
            done.set()
        calls = sum(caller.result() for caller in callers)
    print(f"\n{len(NAMES) * SWAPS_EACH} swaps, {networks} to a network, under {calls} calls")
