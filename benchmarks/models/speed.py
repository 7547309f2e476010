"""Whole calls, ours and the peers' in turn."""

from functools import partial
from statistics import median
from time import perf_counter

import sparse8
from benchmarks.models import peers, zoo
from sparse8.runtime import sample_inputs, usable_cores

CASES = ("distilbert", 0.8), ("distilbert", 0), ("minilm", 0.7), ("minilm", 0)
SHAPES = (1, 32), (1, 128), (8, 128)
OURS, TWO_THREADS = "sparse8", "sparse8, two threads"
FEWEST_ROUNDS, SECONDS_A_CELL = 5, 3.0
#: A peer that is this much slower than the fastest leaves after two rounds.
HOPELESS = 1.5
#: A quicker call is made twice, because the others have emptied the caches.
WARMED_BELOW_SECONDS = 0.1


def measure(model, sparsity):
    """For each shape, each contender's median seconds."""
    network = sparse8.load(zoo.quantized(model, sparsity, attention="eager"))
    rivals = peers.all_peers(model, sparsity)
    contenders = {**rivals, OURS: network} | ({TWO_THREADS: network} if usable_cores() > 1 else {})
    cells = []
    for shape in SHAPES:
        inputs = sample_inputs(network, {"input_ids": shape})
        cells.append(_medians({name: partial(run, inputs) for name, run in contenders.items()}))
    return cells


def _medians(calls):
    times = {name: [] for name in calls}
    rounds, end = 0, perf_counter() + SECONDS_A_CELL
    while rounds < FEWEST_ROUNDS or perf_counter() < end:
        for name, call in calls.items():
            sparse8.set_num_threads(2 if name == TWO_THREADS else 1)
            if not rounds or times[name][-1] < WARMED_BELOW_SECONDS:
                call()
            start = perf_counter()
            call()
            times[name].append(perf_counter() - start)
        rounds += 1
        if rounds == 2:
            best = {name: min(times[name]) for name in calls if name not in (OURS, TWO_THREADS)}
            limit = HOPELESS * min(best.values())
            calls = {name: call for name, call in calls.items() if best.get(name, 0) < limit}
    return {name: median(each) for name, each in times.items()}
