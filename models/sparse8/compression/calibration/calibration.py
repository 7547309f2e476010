"""The batches that a fit uses, and how much each layer's errors matter on them."""

from collections.abc import Sequence

from sparse8.compression.calibration import sensitivity
from sparse8.compression.calibration.objective import Objective
from sparse8.compression.calibration.padding import Batch
from sparse8.compression.float_graph import FloatExecutor, Layers, as_rows
from sparse8.compression.progress import Progress, ticker

#: The fit takes no more rows than these, so its memory does not grow with the samples.
_ROWS_A_FEATURE, _FEWEST_PRUNING_ROWS, _MOST_PRUNING_ROWS = 5, 8192, 32_768
QUANTIZING_ROWS = 2048


def pruning_rows(layers: Layers) -> int:
    widest = max(layer.in_features for layer in layers.values())
    return min(max(_FEWEST_PRUNING_ROWS, _ROWS_A_FEATURE * widest), _MOST_PRUNING_ROWS)


def rows_in(program: FloatExecutor, layers: Layers, batch: Batch) -> int:
    """The most rows that a layer gets from this batch."""
    inputs = {site.input for site in program.sites.values()}
    tensors = program.run(layers, batch, inputs)
    return max(1, *(len(as_rows(tensors[name])) for name in inputs))


class Calibration:
    def __init__(
        self,
        program: FloatExecutor,
        layers: Layers,
        batches: Sequence[Batch],
        rows: int,
        progress: Progress,
        keeps_labels: bool = False,
    ) -> None:
        self.program, self.layers = program, layers
        self._batch_rows = max(rows_in(program, layers, batch) for batch in batches[:3])
        self.batches = self.first(batches, rows)
        self.objective = Objective(program, layers, self.batches, keeps_labels)
        tick = ticker(progress, "Measuring each layer's sensitivity", len(self.batches))
        self.sensitivities = sensitivity.measure(
            program, layers, self.objective, self.batches, tick
        )

    def first(self, batches: Sequence[Batch], rows: int) -> list[Batch]:
        """The fewest of the batches that have about that many rows."""
        return list(batches[: -(-rows // self._batch_rows)])
