"""The table of layouts. Each is one module: it packs, multiplies, gives its costs and unpacks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sparse8.kernels.layouts.dense import Dense
from sparse8.kernels.layouts.gathered import Gathered
from sparse8.kernels.layouts.grouped import Grouped
from sparse8.kernels.layouts.groups import Groups
from sparse8.kernels.layouts.layout import Layout
from sparse8.kernels.layouts.windowed import Windowed


class Candidate(NamedTuple):
    pack: Callable[[Groups], Layout]
    #: It is not worth trying where more than this share of the groups' weights are not zero.
    most_fill: float = 1.0


LAYOUTS = {
    "dense": Candidate(Dense),
    "windowed": Candidate(Windowed),
    "sorted": Candidate(partial(Windowed, by_length=True)),
    "grouped": Candidate(Grouped),
    "gathered1": Candidate(partial(Gathered, height=1), most_fill=0.7),
    "gathered4": Candidate(partial(Gathered, height=4), most_fill=0.7),
    "gathered8": Candidate(partial(Gathered, height=8), most_fill=0.7),
}
