"""Static quantization: each layer's input and output parameters, from their range on samples."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sparse8.compression.calibration.padding import Batch, without_padding
from sparse8.compression.float_graph import FloatExecutor, Layers, linear
from sparse8.formats.weights import qparams_fields
from sparse8.runtime import choose_qparams, min_max


def static_fields(
    program: FloatExecutor, layers: Layers, batches: Iterable[Batch], with_outputs: bool
) -> dict[str, dict[str, Any]]:
    """For each layer, the fields of its state that replace dynamic quantization."""
    ranges: dict[tuple[str, str], tuple[float, float]] = defaultdict(lambda: (0, 0))
    for batch in batches:
        tensors = dict(batch)
        for site in program.walk([tensors]):
            site.finish(linear(layers[site.name], tensors[site.input]), tensors)
            for side, name in ("input", site.input), ("output", site.output):
                low, high = min_max(without_padding(tensors[name], batch))
                lowest, highest = ranges[site.name, side]
                ranges[site.name, side] = min(low, lowest), max(high, highest)
    fields: dict[str, dict[str, Any]] = {name: {"dynamic": None} for name in layers}
    for (name, side), bounds in ranges.items():
        if side == "input" or with_outputs:
            fields[name] |= qparams_fields(side, choose_qparams(*bounds))
    return fields
