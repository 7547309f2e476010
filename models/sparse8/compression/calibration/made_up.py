"""Inputs to judge a result on when the user gives none."""

import math
from dataclasses import replace

import numpy as np

from sparse8.compression.calibration import texts
from sparse8.compression.calibration.calibration import QUANTIZING_ROWS, rows_in
from sparse8.compression.calibration.dataset import Dataset, separated
from sparse8.compression.calibration.holdout import Split
from sparse8.compression.calibration.padding import Arrays
from sparse8.compression.calibration.samples import Samples, prepare
from sparse8.compression.evaluate.tasks import Task
from sparse8.compression.float_graph import FloatGraph
from sparse8.compression.float_model import FloatModel
from sparse8.runtime import Network, sample_inputs
from sparse8.spec.values import Array

_SAMPLES, _LENGTH, _MOST_NUMBERS = 256, 16, 2**22
#: Of the largest. Weight decay takes the weights of a feature that is never set below this.
_DEAD = 1e-6


def made_up_split(model: FloatModel, stated_task: str | None) -> tuple[Split, Task]:
    """Stand-in prose for a text model, and random inputs for any other."""
    graph = model.graph
    if model.tokenize and model.metadata.text:
        samples = Samples(texts=texts.stand_ins(model.metadata.text.takes_pairs))
        split, task = prepare(
            model.interface,
            samples,
            stated_task,
            lambda batch: rows_in(model.program, graph.layers, batch),
            QUANTIZING_ROWS,
        )
        return replace(split, origin="stand-in"), task

    arrays = _random_inputs(graph)
    if len({x.shape[:1] for x in arrays.values()}) == 1 and all(x.ndim for x in arrays.values()):
        dataset = Dataset(list(separated([arrays], None)), graph.inputs)
    else:
        dataset = Dataset.of_calls([arrays], graph.inputs)
    example = dataset.example()
    rows_a_number = rows_in(model.program, graph.layers, example) / len(example.places)
    batches = dataset.batches(np.arange(len(dataset)), rows_a_number / dataset.sizes[0])
    return Split(batches, batches, "random"), model.interface.task(example, stated_task)


def _random_inputs(graph: FloatGraph) -> Arrays:
    network = Network(graph.outline)
    arrays = sample_inputs(network)
    first_axes = {x.shape[:1] for x in arrays.values()}
    if len(first_axes) == 1 and all(x.ndim > 1 or len(x) == 1 for x in arrays.values() if x.ndim):
        shapes = {}
        for spec in graph.inputs:
            sizes = zip(arrays[spec.name].shape, spec.shape or (), strict=False)
            shapes[spec.name] = [fixed or min(size, _LENGTH) for size, fixed in sizes]
        numbers = sum(math.prod(shape[1:]) for shape in shapes.values())
        count = int(np.clip(_MOST_NUMBERS // numbers, 2, _SAMPLES))
        arrays = sample_inputs(network, {n: [count, *x[1:]] for n, x in shapes.items() if x})
    for node in graph.linears:
        if (name := node.inputs[0]) in arrays:
            arrays[name] = arrays[name] * _likely_sizes(graph.layers[node.layer].weight)
            break
    return arrays


def _likely_sizes(weight: Array) -> Array:
    """Training gives large features small weights, and features of unlike sizes harm 8 bits."""
    norms = np.linalg.norm(weight.astype(np.float64), axis=0)
    if not (live := norms[norms > _DEAD * norms.max()]).size:
        return np.ones(len(norms), np.float32)
    low, usual, high = np.quantile(live, [0.1, 0.5, 0.9])
    sizes = np.where(norms > _DEAD * norms.max(), usual / np.clip(norms, low, high), 1)
    return sizes.astype(np.float32)
