"""The time and the memory of one call on very many long texts."""

import tracemalloc
from time import perf_counter

import numpy as np

import sparse8
from benchmarks.models import workloads

TEXTS, TOKENS = (100, 1000), 512


def measure(path):
    """By the number of texts: seconds, and the peak bytes beyond the model, inputs and outputs."""
    network, results = sparse8.load(path), {}
    names = [each.name for each in network.inputs]
    sparse8.set_num_threads(1)
    for texts in (1, *TEXTS):
        ids = np.random.default_rng(0).integers(1000, 30_000, (texts, TOKENS))
        inputs = workloads.padded(ids, names)
        tracemalloc.start()  # it sees NumPy's arrays, and kernels allocate nothing
        start = perf_counter()
        outputs = network(inputs)
        seconds, peak = perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        results[texts] = seconds, peak - sum(output.nbytes for output in outputs.values())
    return {texts: results[texts] for texts in TEXTS}
