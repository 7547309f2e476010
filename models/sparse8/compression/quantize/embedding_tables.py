"""Decides whether a model's large embedding tables are stored in 8 bits."""

from collections.abc import Sequence
from dataclasses import replace

from sparse8.compression.calibration.padding import Batch
from sparse8.compression.evaluate.evaluator import Evaluator
from sparse8.compression.evaluate.tasks import Task
from sparse8.compression.float_graph import FloatGraph, with_small_tables
from sparse8.compression.float_model import FloatModel
from sparse8.compression.progress import silent

#: They may add this much relative error, or this share of the error that is allowed.
_ERROR, _SHARE = 0.02, 0.25
_BATCHES = 4


def with_harmless_int8_tables(
    model: FloatModel, batches: Sequence[Batch], max_error: float | None
) -> FloatGraph:
    if not (smaller := with_small_tables(model.graph)):
        return model.graph
    task = Task(dict.fromkeys(model.graph.outputs, "other"))
    evaluator = Evaluator(model.run, batches[:_BATCHES], task, silent)
    error = evaluator.agreement(FloatModel(smaller).run, "").error
    # A copy, so that what running it has cached is not kept.
    return replace(smaller) if error <= min(_ERROR, _SHARE * (max_error or 1)) else model.graph
