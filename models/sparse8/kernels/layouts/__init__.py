"""The table of layouts. Each is one module: it packs, multiplies, gives its costs and unpacks."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sparse8.kernels.layouts import dense, gathered, shuffled
from sparse8.kernels.layouts.base import Layout
from sparse8.kernels.layouts.grouped import Grouped
from sparse8.kernels.layouts.packing.weight_groups import Groups
from sparse8.kernels.layouts.windowed import Windowed

#: Picking single features pays only where at most this share of the groups' weights are not zero.
_NARROW_BLOCKS = 0.7


class LayoutEntry(NamedTuple):
    pack: Callable[[Groups], Layout]
    #: It is not tried on layers whose groups are fuller than this, or that are wider.
    most_fill: float = 1.0
    most_features: float = math.inf


LAYOUTS = {
    "dense": LayoutEntry(dense.Dense, most_features=dense.MOST_FEATURES),
    "windowed": LayoutEntry(Windowed),
    "sorted": LayoutEntry(partial(Windowed, by_length=True)),
    "shuffled": LayoutEntry(shuffled.Shuffled, _NARROW_BLOCKS, shuffled.MOST_FEATURES),
    "grouped": LayoutEntry(Grouped),
    "grouped2": LayoutEntry(partial(Grouped, height=2)),
    "grouped4": LayoutEntry(partial(Grouped, height=4)),
    **{
        f"gathered{height}": LayoutEntry(partial(gathered.Gathered, height=height), _NARROW_BLOCKS)
        for height in gathered.HEIGHTS
    },
}
