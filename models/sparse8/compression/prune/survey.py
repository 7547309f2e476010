"""Goes through the float model once, and lists the ways to prune each layer or group of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparse8.compression import parallel
from sparse8.compression.calibration.calibration import Calibration
from sparse8.compression.calibration.moments import Moments
from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.float_graph import Layers
from sparse8.compression.float_graph.attention_blocks import AttentionBlock
from sparse8.compression.prune.error_curves import Menu, Variant
from sparse8.compression.prune.heads import Surveyed, balanced, with_smaller_heads
from sparse8.compression.prune.neurons import with_fewer_neurons

_CAME_PRUNED = 0.1
#: Choosing among variants takes fewer rows than fitting one does.
_FEWEST_ROWS, _ROWS_A_FEATURE = 8192, 3
#: So many groups' covariances are held, to be worked through side by side.
_GROUPS_AT_ONCE = 4

Group = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Survey:
    #: For each group of layers, its variants. The first removes no neuron and no head.
    units: list[list[Variant]]
    #: The same model, in the channels that the variants speak of.
    layers: Layers
    sensitivities: dict[str, Sensitivity]


def survey(
    given: Calibration,
    names: Sequence[str],
    attention: Sequence[AttentionBlock],
    menu: Menu,
    on_layer: Callable[[], None],
) -> Survey:
    found = Survey([], dict(given.layers), dict(given.sensitivities))
    blocks: dict[Group, AttentionBlock] = {block.layers: block for block in attention}
    pairs = ((name, given.program.follower(given.program.sites[name]) or "") for name in names)
    groups = _groups([*blocks, *pairs], names, given.layers)
    ready: list[list[Surveyed]] = []

    def work_through_ready() -> None:
        for members, variants in parallel.each(partial(_variants, blocks, menu), ready):
            found.units.append(variants)
            found.layers.update({x.site.name: x.layer for x in members})
            found.sensitivities.update({x.site.name: x.sensitivity for x in members})
        ready.clear()

    waiting: dict[str, Surveyed] = {}
    for layer in _surveyed(given, names, on_layer):
        waiting[layer.site.name], group = layer, groups[layer.site.name]
        if waiting.keys() >= set(group):
            ready.append([waiting.pop(name) for name in group])
        if len(ready) == _GROUPS_AT_ONCE:
            work_through_ready()
    work_through_ready()
    return found


def _groups(linked: Sequence[Group], names: Sequence[str], layers: Layers) -> dict[str, Group]:
    """For each layer, those that lose channels together with it. Zeros keep theirs in place."""
    free = {name for name in names if np.mean(layers[name].weight == 0) < _CAME_PRUNED}
    groups: dict[str, Group] = {name: (name,) for name in names}
    for group in linked:
        if free.issuperset(group):
            free.difference_update(group)
            groups |= dict.fromkeys(group, group)
    return groups


def _surveyed(
    given: Calibration, names: Sequence[str], on_layer: Callable[[], None]
) -> Iterator[Surveyed]:
    runs = [dict(batch) for batch in given.first(given.batches, _rows_to_survey(given, names))]
    for site in given.program.walk(runs):
        layer, sensitivity = given.layers[site.name], given.sensitivities[site.name]
        if site.name in names:
            moments = Moments(site.name, [run[site.input] for run in runs], sensitivity)
            yield Surveyed(site, layer, sensitivity, moments.spread, moments.hessian)
        site.apply_to_all(layer, runs)
        on_layer()


def _rows_to_survey(given: Calibration, names: Sequence[str]) -> int:
    return max(
        _FEWEST_ROWS,
        _ROWS_A_FEATURE * max((given.layers[name].in_features for name in names), default=0),
    )


def _variants(
    blocks: Mapping[Group, AttentionBlock], menu: Menu, members: list[Surveyed]
) -> tuple[list[Surveyed], list[Variant]]:
    if block := blocks.get(tuple(each.site.name for each in members)):
        members, key_worths = balanced(block, members)
        return members, list(with_smaller_heads(block, members, key_worths, menu))
    first, _ = members[0].scaled()
    if len(members) == 1:
        return members, [Variant([first.curves(menu)])]
    return members, list(with_fewer_neurons(first, *members[1].scaled(), menu))
