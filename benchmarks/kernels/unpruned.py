"""Each pruned layer against the same shape unpruned: pruning must never make a layer slower."""

from functools import partial

from benchmarks.kernels import timing
from benchmarks.kernels.cases import Case
from benchmarks.kernels.cells import OURS, cell, random_input

UNPRUNED = "unpruned"
SHAPES = [(384, 384), (3072, 768), (768, 3072)]
BLOCKS = [(1, 4), (2, 4), (4, 4), (4, 1), (8, 1), (1, 1)]
SPARSITIES = [0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9]
ROWS = [1, 2, 3, 4, 5, 9, 13, 17, 33, 128]


def over_unpruned():
    for shape in SHAPES:
        dense = Case(shape, 0, is_bell_shaped=True)
        for block in BLOCKS:
            cases = [Case(shape, each, block, is_bell_shaped=True) for each in SPARSITIES]
            layers = {UNPRUNED: dense.layer} | {at: case.layer for at, case in enumerate(cases)}
            for rows in ROWS:
                x = random_input(dense, rows, dynamic=True)
                calls = {name: partial(layer, x, dynamic="row") for name, layer in layers.items()}
                seconds = timing.medians(calls, rounds=7)
                for at, case in enumerate(cases):
                    yield cell(case, rows, {OURS: seconds[at], UNPRUNED: seconds[UNPRUNED]})
