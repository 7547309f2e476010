"""Runs models on the held-out samples, and compares each with the reference."""

from collections.abc import Sequence
from functools import cached_property

from sparse8.compression.calibration.padding import Arrays, Batch, Runner
from sparse8.compression.evaluate.agreement import Agreement, Outputs, collect, measure
from sparse8.compression.evaluate.tasks import Task
from sparse8.compression.progress import Progress, ticker
from sparse8.runtime import Model, Network, dequantize


class Evaluator:
    def __init__(
        self, reference: Runner, batches: Sequence[Batch], task: Task, progress: Progress
    ) -> None:
        self._reference, self._batches = reference, batches
        self.task, self._progress = task, progress

    def agreement(self, run: Runner, doing: str) -> Agreement:
        return self.judged(run, doing)[1]

    def judged(self, run: Runner, doing: str) -> tuple[Outputs, Agreement]:
        expected = self._expected
        outputs = self._outputs(run, doing)
        return outputs, measure(self.task, outputs, expected)

    def measure(self, outputs: Outputs) -> Agreement:
        return measure(self.task, outputs, self._expected)

    @cached_property
    def _expected(self) -> Outputs:
        return self._outputs(self._reference, "Running the float model on the held-out samples")

    def _outputs(self, run: Runner, doing: str) -> Outputs:
        return collect(run, self._batches, ticker(self._progress, doing, len(self._batches)))


def runner_of(model: Model | Network, output: str = "output") -> Runner:
    """`output` names a chain's. It is rounded to 8 bits if the chain stores parameters for that."""
    if isinstance(model, Network):
        return model
    qparams = model.layers[-1].defaults.qparams("output")

    def run(batch: Arrays) -> Arrays:
        (x,) = batch.values()
        y = dequantize(model(x, output_datatype="UINT8"), *qparams) if qparams else model(x)
        return {output: y}

    return run
