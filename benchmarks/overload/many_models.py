"""More large models than fit in memory, and thousands of small ones."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.http.layers import random_state
from benchmarks.overload.servers import MAX_MEMORY, megabytes, serving, watching
from sparse8.spec import ChainState
from sparse8_service.process.memory_limit import PROCESS_BYTES
from tests.service.calls import post

HEAD = ["Models", "Figure"]
_LARGE, _SMALL = "16 of 16384x16384, called at once", "3,000 of 64x64"


def rows(prefix):
    with serving(prefix, ChainState([random_state(64, 64, 0.9)]), 3000) as server:
        started = time.monotonic()
        for index in range(3000):
            _call(server, index, 64)
        called_at = time.monotonic()
        soon = _share_of_a_core(server)
        large = _large_models(prefix)
        time.sleep(max(0, called_at + 60 - time.monotonic()))  # until the leases are renewed
        return [
            *large,
            [_SMALL, "A first call to each", f"{called_at - started:.1f} s"],
            [_SMALL, "Share of a core when idle", soon],
            [_SMALL, "The same a minute later", _share_of_a_core(server)],
        ]


def _call(server, index, features):
    post(server.http, f"m{index}", np.ones(features, np.float32), True).raise_for_status()


def _large_models(prefix):
    with serving(prefix, ChainState([random_state(16384, 16384, 0.9)]), 16) as server:
        with watching(server) as seen, ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda index: _call(server, index, 16384), range(16)))
        allowed = PROCESS_BYTES + MAX_MEMORY + 4 * server.file_bytes
    return [
        [_LARGE, "Peak memory", f"{seen['peak']} of {megabytes(allowed)} allowed"],
        [_LARGE, "Slowest probe", seen["probe"]],
    ]


def _share_of_a_core(server, seconds=5):
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return f"{(sum(process.cpu_times()[:2]) - before) / seconds:.1%}"
