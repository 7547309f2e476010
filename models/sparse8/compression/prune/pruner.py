"""Prunes a calibrated model to any sparsity. What all sparsities share is worked out once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from sparse8.advice import option
from sparse8.compression.calibration.calibration import Calibration, pruning_rows
from sparse8.compression.float_graph import Layers
from sparse8.compression.progress import Progress, ticker
from sparse8.compression.prune import error_curves
from sparse8.compression.prune.allocation import Allocation, Choice, allocate
from sparse8.compression.prune.blocks import largest_blocks
from sparse8.compression.prune.cost_model import Block
from sparse8.compression.prune.layerwise_fit import Fitted, fit
from sparse8.errors import LimitError, TensorError, shown

#: Beyond this, the covariance of one layer's inputs would take gigabytes.
_MOST_FEATURES = 16_384


def check_widths(layers: Layers) -> None:
    widest = max(layers.values(), key=lambda layer: layer.in_features)
    if widest.in_features > _MOST_FEATURES:
        raise LimitError(
            f"the layer {shown(widest.name)} has {widest.in_features:,} input features; pruning "
            f"with samples takes at most {_MOST_FEATURES:,}. Without {option('sparsity')} it "
            "is only quantized"
        )


def by_magnitude(layers: Layers, choices: Mapping[str, Choice]) -> Fitted:
    """With no samples, the blocks with the least sum of squares go."""
    masks = {
        name: largest_blocks(layers[name].weight, choice.block, choice.sparsity)
        for name, choice in choices.items()
    }
    return Fitted(
        {name: replace(x, weight=x.weight * masks[name]) for name, x in layers.items()}, {}
    )


class Pruner:
    """`held_out_share` of the samples are not in `calibration`, but count toward the minimum."""

    def __init__(
        self,
        calibration: Calibration,
        candidates: Sequence[str],
        block: Block | None,
        held_out_share: float,
        progress: Progress,
    ) -> None:
        self._calibration, self._progress = calibration, progress
        self._blocks = [block] if block else error_curves.BLOCKS
        layers, sensitivities = calibration.layers, calibration.sensitivities
        rows = round(max(each.rows for each in sensitivities.values()) / (1 - held_out_share))
        widest = max(layer.in_features for layer in layers.values())
        if rows and rows < (needed := error_curves.rows_needed(widest)):
            raise TensorError(
                f"the samples give {rows:,} distinct rows, such as tokens, that affect the output; "
                f"pruning {widest:,} input features needs at least {needed:,}, and gains from up "
                f"to {pruning_rows(layers):,}"
            )
        candidate_layers = {name: layers[name] for name in candidates}
        #: The layers that a model's sparsity is a share of.
        self.prunable = error_curves.prunable(candidate_layers, sensitivities) or list(candidates)

    def allocation(self, sparsity: float) -> Allocation:
        return allocate(self._variants, sparsity)

    def fit(self, choices: Mapping[str, Choice], doing: str) -> Fitted:
        given = self._calibration
        tick = ticker(self._progress, doing, len(given.layers))
        return fit(given.program, given.layers, given.sensitivities, choices, given.batches, tick)

    @cached_property
    def _variants(self) -> list[list[error_curves.Variant]]:
        given = self._calibration
        tick = ticker(self._progress, "Estimating what each layer can lose", len(given.layers))
        return error_curves.survey(
            given.program,
            given.layers,
            given.sensitivities,
            self.prunable,
            self._blocks,
            given.batches,
            tick,
        )
