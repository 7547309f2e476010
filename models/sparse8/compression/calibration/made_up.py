"""Inputs to judge a result on when the user gives none."""

from dataclasses import replace

import numpy as np

from sparse8.compression.calibration import texts
from sparse8.compression.calibration.calibration import QUANTIZING_ROWS, rows_in
from sparse8.compression.calibration.dataset import Dataset, separated
from sparse8.compression.calibration.holdout import Split
from sparse8.compression.calibration.samples import Samples, prepare
from sparse8.compression.evaluate.tasks import Task
from sparse8.compression.float_model import FloatModel
from sparse8.runtime import Network, sample_inputs

_RANDOM_ROWS, _RANDOM_SEQUENCES = 256, 16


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

    are_rows = all(len(x.shape or ()) <= 2 and x.dtype.kind == "f" for x in graph.inputs)
    count = _RANDOM_ROWS if are_rows else _RANDOM_SEQUENCES
    sizes = {x.dimension(0): count for x in graph.inputs if x.shape and not x.shape[0]}
    arrays = sample_inputs(Network(graph.outline), sizes=sizes)
    if {x.shape[:1] for x in arrays.values()} == {(count,)}:
        dataset = Dataset(list(separated([arrays], None)), graph.inputs)
    else:
        dataset = Dataset.of_calls([arrays], graph.inputs)
    batches = dataset.batches(np.arange(len(dataset)), 1 / dataset.sizes[0])
    return Split(batches, batches, "random"), model.interface.task(dataset.example(), stated_task)
