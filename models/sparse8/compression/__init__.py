"""From float weights to pruned int8 layers."""

from typing import Any

from sparse8.compression.chain import DEFAULT_SPARSITY, Compressor
from sparse8.compression.study import BATCHES, Study, Trial
from sparse8.formats.checkpoints.float_chain import find_layers
from sparse8.formats.checkpoints.picking import layers_named
from sparse8.runtime.layer import SparseLinear
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer, calibration_rows

__all__ = ["BATCHES", "Study", "Trial", "compress", "find_layers", "layers_named"]


def compress(
    weight: Any,
    bias: Any = None,
    sparsity: float = DEFAULT_SPARSITY,
    block: tuple[int, int] = (1, 4),
    calibration: Any = None,
    *,
    activation: str = NONE,
    static: bool = False,
) -> SparseLinear:
    """Prune a float `[out, in]` matrix in blocks, and quantize it per channel.

    `sparsity` is the share of blocks removed. Weights that are zero already stay zero.
    Without `calibration` the smallest blocks go. With it, sample inputs `[..., in]`, the blocks
    that matter least to the output go, and the rest are refitted to make up for them.
    `static` also stores input and output pairs, chosen from the samples. Without it, the layer
    quantizes each row of its input apart.
    """
    layer = FloatLayer.parse(weight, bias, activation)
    rows = None if calibration is None else calibration_rows(calibration, layer)
    compressed = Compressor([layer], block, rows, static).compress([sparsity])
    return SparseLinear(compressed.states[0])
