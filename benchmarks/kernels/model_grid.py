"""Layers as models run them: float in and out, quantized by row, with weights out of cache."""

import itertools
import math
from functools import partial

from benchmarks.kernels import peers, timing
from benchmarks.kernels.cases import Case
from benchmarks.kernels.cells import OURS, cell, cells_of_each, check, random_input
from sparse8.spec.activations import ACTIVATIONS
from tests import reference

#: MiniLM's, and those that DistilBERT and ViT-B share.
SHAPES = [(384, 384), (1536, 384), (384, 1536), (768, 768), (3072, 768), (768, 3072)]
SPARSITIES = [0.0, 0.5, 0.7, 0.8, 0.9]
ROWS = [16, 40, 128, 1024]
#: Each block, and whether its weights are bell-shaped.
KINDS = [((1, 4), True), ((4, 1), True), ((1, 4), False)]
#: A contender rotates over copies of its layer that have this many weights in all.
ROTATED_WEIGHTS = 12e6
#: With more rows a call reads its weights many times, so one turn takes only some of the copies.
ROWS_OF_A_WHOLE_TURN = 128
CHECKED_ROWS = 40


def _rotation(calls, count):
    """A call that makes the next `count` of `calls`."""
    endless = itertools.cycle(calls)

    def turn():
        for call in itertools.islice(endless, count):
            call()

    return turn


def _one_shape(shape):
    copies = range(math.ceil(ROTATED_WEIGHTS / math.prod(shape)))
    cases = [Case(shape, sparsity, *kind) for kind in KINDS for sparsity in SPARSITIES]
    layers = [[case.pack() for _ in copies] for case in cases]
    for activation in ("none", "gelu"):
        parameters = {"dynamic": "row", "activation": activation}
        # A dense peer's time doesn't depend on its weights' values, so one set serves all cases.
        rivals = [peers.dense_peers(cases[0], True, activation == "gelu") for _ in copies]
        x = random_input(cases[0], CHECKED_ROWS, dynamic=True)
        activate = ACTIVATIONS[activation].function
        expected = [activate(reference.call(e[0].to_state(), x, dynamic="row")) for e in layers]
        for each, answer in zip(layers, expected, strict=True):
            check(OURS, each[0](x, **parameters), answer)
        for name, bind in rivals[0].items():
            check(name, bind(x)(), expected[0])

        for rows in ROWS:
            x = random_input(cases[0], rows, dynamic=True)
            count = min(len(copies), math.ceil(len(copies) * ROWS_OF_A_WHOLE_TURN / rows))
            taken = len(copies) if rows <= ROWS_OF_A_WHOLE_TURN else count
            calls = {name: [each[name](x) for each in rivals[:taken]] for name in rivals[0]}
            for index, each in enumerate(layers):
                calls[index] = [partial(layer, x, **parameters) for layer in each[:taken]]
            turns = timing.medians({k: _rotation(v, count) for k, v in calls.items()}, rounds=5)
            seconds = {name: each / count for name, each in turns.items()}
            for each in cells_of_each(cases, rows, seconds):
                yield each | {"activation": activation}


def models():
    for shape in SHAPES:
        yield from _one_shape(shape)


def float_stages():
    """What quantizing, float output and GELU add to a uint8 call."""
    case, rows = Case((3072, 768), 0.8, is_bell_shaped=True), 128
    x = random_input(case, rows, dynamic=True)
    calls = {
        OURS: peers.ours(case)(random_input(case, rows)),
        "float": partial(case.layer, x, dynamic="row"),
        "gelu": partial(case.layer, x, dynamic="row", activation="gelu"),
    }
    yield cell(case, rows, timing.medians(calls, rounds=51))
