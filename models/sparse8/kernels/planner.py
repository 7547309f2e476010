"""Chooses a layer's layouts, and the kernels for each row count, from estimated cycles.

Every choice gives the same result; only the speed differs.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from sparse8.kernels.constants import MAX_TILE, WIDE
from sparse8.kernels.cpu import ISA
from sparse8.kernels.layouts import LAYOUTS
from sparse8.kernels.layouts.base import KernelOption, Layout, with_reading
from sparse8.kernels.layouts.packing.weight_groups import Groups

_SAMPLES, _SAMPLE_CHANNELS = 4, 64
#: How much calls of each size count in the choice. Models mostly run many rows.
_IMPORTANCE = {1: 0.08, 2: 0.02, 4: 0.05, 16: 0.3, MAX_TILE: 0.55}
_SEQUENCE_IMPORTANCE = {8: 0.05, 16: 0.3, MAX_TILE: 0.65}
#: At each of these, a layer's estimate may be at most `_SLACK` times that of an unpruned one.
_ROW_COUNTS, _SLACK = (*_IMPORTANCE, 8), 1.05
#: Where that takes more memory than is allowed: what one more dense size is worth, as log time.
_COST_OF_MEMORY = 0.15
#: With this share of weights not zero, no other layout pays, and trying them slows loading.
_UNPRUNED_DENSITY = 0.9
#: A second layout costs memory, so it must save this share of the time.
_WORTHWHILE = 0.04
#: A layer this sparse should beat a dense one at any batch, even at some cost at large ones.
_SPARSE_DENSITY, _COST_OF_LOSING = 0.21, 0.4
#: A sparser layer should be smaller: with up to this share of its blocks, two layouts get this
#: share of the dense bytes, and more in proportion.
_FEW_BLOCKS, _MEMORY_WITH_FEW_BLOCKS = 0.1, 0.56
#: What a layer keeps for each channel besides its layouts.
_CHANNEL_BYTES = 18


class Usage(NamedTuple):
    """What a network knows of how one of its layers will run."""

    #: Whether it has a row for each token, and so never just a few.
    on_sequences: bool = False
    #: What it may take for a second layout, beyond its share of the dense size.
    spare_bytes: int = 0


ALONE = Usage()


def _try_layouts(sample: Groups) -> dict[str, Layout]:
    fill = sample.fill()
    return {
        name: entry.pack(sample)
        for name, entry in LAYOUTS.items()
        if fill <= entry.most_fill and sample.in_features <= entry.most_features
    }


def pack_for_sequences(groups: Groups) -> dict[str, Layout]:
    """The one best layout for eight rows or more."""
    sample = groups.sample(_SAMPLES, _SAMPLE_CHANNELS)
    tried = _try_layouts(sample)

    def penalty(name: str) -> float:
        cycles = _cycles_by_rows(list(tried[name].kernel_options()))
        return sum(share * math.log1p(cycles[n]) for n, share in _SEQUENCE_IMPORTANCE.items())

    best = min(tried, key=penalty)
    return {best: tried[best] if sample is groups else LAYOUTS[best].pack(groups)}


def pack_best(
    groups: Groups, block_size: int, sparsity: float, spare_bytes: int = 0
) -> dict[str, Layout]:
    """The best layout, or the best two if they pay and fit in memory. Tried on a sample.

    Two that don't fit are kept only where the layer would otherwise be slower than unpruned.
    """
    sample = groups.sample(_SAMPLES, _SAMPLE_CHANNELS)
    weights = sample.channels * groups.in_features
    density = 4 * sample.fill() * sample.stored / weights
    has_no_room = spare_bytes < groups.channels * groups.in_features
    is_unpruned = density > _UNPRUNED_DENSITY
    if is_unpruned and has_no_room and groups.in_features <= LAYOUTS["dense"].most_features:
        return {"dense": LAYOUTS["dense"].pack(groups)}
    tried = _try_layouts(sample)
    cycles = {name: _cycles_by_rows(list(each.kernel_options())) for name, each in tried.items()}
    sizes = {name: each.nbytes for name, each in tried.items()}
    growth = groups.stored / max(1, sample.stored)
    share_of_dense = _most_memory(block_size, sparsity)
    room = groups.channels * (share_of_dense * groups.in_features - _CHANNEL_BYTES) + spare_bytes
    is_sparse = density <= _SPARSE_DENSITY

    def least(names: Sequence[str], rows: int) -> float:
        return min(cycles[name][rows] for name in names)

    def penalty(names: Sequence[str]) -> float:
        loses = is_sparse and any(least(names, n) > _dense_cycles(weights, n) for n in _IMPORTANCE)
        time = sum(share * math.log1p(least(names, rows)) for rows, share in _IMPORTANCE.items())
        return time + _WORTHWHILE * len(names) + _COST_OF_LOSING * loses

    def penalty_with_memory(names: Sequence[str]) -> float:
        return penalty(names) + _COST_OF_MEMORY * sum(sizes[name] for name in names) / weights

    def keeps_up_with_unpruned(names: Sequence[str]) -> bool:
        if "dense" not in tried:
            return True
        # The dense layout skips the steps that are all zero. An unpruned layer has none.
        unpruned = max(1, weights / sizes["dense"])
        return all(least(names, n) <= _SLACK * unpruned * cycles["dense"][n] for n in _ROW_COUNTS)

    def packed(names: Sequence[str]) -> dict[str, Layout]:
        return {n: tried[n] if sample is groups else LAYOUTS[n].pack(groups) for n in names}

    ones, twos = list(combinations(tried, 1)), list(combinations(tried, 2))
    fitting = [both for both in twos if growth * sum(sizes[name] for name in both) <= room]
    best = min([*ones, *fitting], key=penalty)
    if not keeps_up_with_unpruned(best):
        return packed(min(filter(keeps_up_with_unpruned, [*ones, *twos]), key=penalty_with_memory))

    layouts, alone = packed(best), min(ones, key=penalty)
    misjudged = len(best) > 1 and sum(layout.nbytes for layout in layouts.values()) > room
    return packed(alone) if misjudged and keeps_up_with_unpruned(alone) else layouts


def _most_memory(block_size: int, sparsity: float) -> float:
    """The share of its dense size that a layer with two layouts may take."""
    # Blocks smaller than a group spend more of their bytes on places.
    if block_size < 4:
        return 1
    return min(ISA.most_memory, _MEMORY_WITH_FEW_BLOCKS * max(1, (1 - sparsity) / _FEW_BLOCKS))


def _dense_cycles(weights: int, rows: int) -> float:
    """Of a dense kernel that is as good as can be."""
    return with_reading(rows * weights / WIDE * ISA.small_dot_cycles, weights)


def _cycles_by_rows(kernel_options: Sequence[KernelOption]) -> dict[int, float]:
    return {
        rows: min(-(-rows // o.rows) * o.cycles for o in kernel_options) for rows in _ROW_COUNTS
    }


def schedule(
    kernel_options: Sequence[KernelOption], overhead: float
) -> tuple[list[int], list[float]]:
    """For 0 to MAX_TILE + 1 rows left: the kernel to run next, and the cycles of all that are left.

    `overhead` is what each tile costs besides its multiply.
    """
    chosen, cycles = [0], [0.0]
    for rows in range(1, MAX_TILE + 1):
        totals = [o.cycles + overhead + cycles[max(0, rows - o.rows)] for o in kernel_options]
        # Of equal plans, prefer the one that starts with the widest tile.
        best = min(
            range(len(kernel_options)), key=lambda at: (round(totals[at]), -kernel_options[at].rows)
        )
        chosen.append(best)
        cycles.append(totals[best])
    per_row = [(o.cycles + overhead) / o.rows for o in kernel_options]
    return [*chosen, per_row.index(min(per_row))], cycles
