"""Prunes a calibrated model to any sparsity. What all sparsities share is worked out once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from sparse8.advice import option
from sparse8.compression.calibration.calibration import Calibration, pruning_rows
from sparse8.compression.float_graph import FloatExecutor, FloatGraph, Layers
from sparse8.compression.float_graph.attention_blocks import find_attention_blocks, with_heads
from sparse8.compression.progress import Progress, ticker
from sparse8.compression.prune import error_curves
from sparse8.compression.prune.allocation import Allocation, Choice, allocate
from sparse8.compression.prune.blocks import largest_blocks
from sparse8.compression.prune.error_curves import Menu
from sparse8.compression.prune.layerwise_fit import Fitted, fit
from sparse8.compression.prune.survey import Survey, survey
from sparse8.errors import LimitError, TensorError, shown
from sparse8.runtime import trim_heap

#: Beyond this, the covariance of one layer's inputs would take gigabytes.
_MOST_FEATURES = 16_384
#: Layer norms and the like, as a share of the time of the dense layers.
_BETWEEN_LAYERS = 0.05


def check_widths(layers: Layers) -> None:
    widest = max(layers.values(), key=lambda layer: layer.in_features)
    if widest.in_features > _MOST_FEATURES:
        raise LimitError(
            f"the layer {shown(widest.name)} has {widest.in_features:,} input features; pruning "
            f"with samples takes at most {_MOST_FEATURES:,}. Without {option('sparsity')} it "
            "is only quantized"
        )


def by_magnitude(layers: Layers, choices: Mapping[str, Choice]) -> Layers:
    """With no samples, the blocks with the least sum of squares go."""
    masks = {
        name: largest_blocks(layers[name].weight, choice.block, choice.sparsity)
        for name, choice in choices.items()
    }
    return {name: replace(x, weight=x.weight * masks[name]) for name, x in layers.items()}


class Pruner:
    """`held_out_share` of the samples are not in `calibration`, but count toward the minimum.

    Only with `graph`, the calibration's own, may attention be resized.
    """

    def __init__(
        self,
        calibration: Calibration,
        candidates: Sequence[str],
        menu: Menu,
        graph: FloatGraph | None,
        held_out_share: float,
        progress: Progress,
    ) -> None:
        self._calibration, self._progress = calibration, progress
        self._menu, self._graph = menu, graph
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

        self._allocations: dict[float, Allocation] = {}

    def allocation(self, sparsity: float) -> Allocation:
        if sparsity not in self._allocations:
            self._allocations[sparsity] = allocate(self._survey.units, sparsity)
        return self._allocations[sparsity]

    def share_of_time(self, sparsity: float) -> float:
        """What the model is expected to take, beside the unpruned one."""
        given, whole = self._calibration, self.allocation(0).time
        rest = _BETWEEN_LAYERS * whole
        for name in given.layers.keys() - self.prunable:
            shape, site = given.layers[name].weight.shape, given.program.sites[name]
            a_row = self._menu.costs.layer(shape, site.activation, self._menu.blocks[0])[0]
            rest += given.sensitivities[name].rows * a_row
        return (self.allocation(sparsity).time + rest) / (whole + rest)

    def fit(
        self, choices: Mapping[str, Choice], doing: str, allocation: Allocation | None = None
    ) -> Fitted:
        """Choices from an `allocation` speak of the survey's channels."""
        given = self._calibration
        source = self._survey if allocation else given
        tick = ticker(self._progress, doing, len(given.layers))
        student = Fitted({}, given.program)
        if self._graph and allocation and allocation.heads:
            program = FloatExecutor(with_heads(self._graph, allocation.heads))
            student = Fitted({}, program, allocation.heads)
        teacher = Fitted(source.layers, given.program)
        fit(teacher, student, source.sensitivities, choices, given.batches, tick)
        return student

    @cached_property
    def _survey(self) -> Survey:
        given, graph = self._calibration, self._graph
        tick = ticker(self._progress, "Estimating what each layer can lose", len(given.layers))
        attention = find_attention_blocks(graph, given.program, given.batches[0]) if graph else []
        trim_heap()
        return survey(given, self.prunable, attention, self._menu, tick)
