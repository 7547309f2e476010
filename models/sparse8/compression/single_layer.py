"""`sparse8.compress`: the pipeline, for one matrix."""

from typing import Any

from sparse8.advice import option
from sparse8.compression.calibration.samples import Samples
from sparse8.compression.float_model import FloatModel
from sparse8.compression.options import Options
from sparse8.compression.pipeline import Pipeline
from sparse8.errors import TensorError
from sparse8.runtime import SparseLinear
from sparse8.spec import values
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer


def compress(
    weight: Any,
    bias: Any = None,
    sparsity: float | None = None,
    block: tuple[int, int] = (1, 4),
    calibration: Any = None,
    *,
    activation: str = NONE,
    static: bool = False,
    min_agreement: float | None = None,
    max_error: float | None = None,
) -> SparseLinear:
    """Quantize a float `[out, in]` matrix to int8 and, if asked, prune it in blocks.

    `sparsity` is the share of blocks to remove. `min_agreement` or `max_error` finds the highest
    sparsity that keeps it instead. Weights that are zero already stay zero.

    Without `calibration` the smallest blocks go. With it, sample inputs `[..., in]`, the blocks
    that matter least to the output go, and the rest are refitted to make up for them.
    `static` also stores quantization parameters for the input and the output, from the samples.
    """
    layer = FloatLayer.parse(weight, bias, activation)
    options = Options.parse(sparsity, max_error, min_agreement, block=block, static=static)
    samples = None
    if calibration is not None:
        rows = values.finite_floats(calibration, option("calibration"), TensorError)
        samples = Samples([{"input": rows}])
    result = Pipeline(FloatModel.of_layers([layer]), samples, options, needs_chain=True).run()
    (state,) = result.state.named_layers.values()
    return SparseLinear(state)
