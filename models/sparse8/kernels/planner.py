"""Chooses a layer's layouts, and the passes for each row count, from estimated cycles.

Every choice gives the same result; only the speed differs.
"""

from collections.abc import Sequence

from sparse8.kernels.layouts import LAYOUTS
from sparse8.kernels.layouts.groups import Groups
from sparse8.kernels.layouts.layout import Offer
from sparse8.kernels.records import MAX_TILE

_SAMPLES, _SAMPLE_CHANNELS = 4, 64


def choose_layouts(groups: Groups) -> list[str]:
    """The best layout for many rows and, if it pays, another for one. Tried on a sample."""
    sample = groups.sample(_SAMPLES, _SAMPLE_CHANNELS)
    fill = sample.fill()
    offers = {
        name: list(candidate.pack(sample).offers())
        for name, candidate in LAYOUTS.items()
        if fill <= candidate.most_fill
    }
    per_row = {name: min(o.cycles / o.rows for o in offer) for name, offer in offers.items()}
    one_row = {name: min(o.cycles for o in offer) for name, offer in offers.items()}
    many, few = min(per_row, key=per_row.__getitem__), min(one_row, key=one_row.__getitem__)
    # A second layout costs memory, so it must gain much on a first that has a one-row pass too.
    gain = 1.75 if any(offer.rows == 1 for offer in offers[many]) else 1.15
    return [many, few] if one_row[few] * gain < one_row[many] else [many]


def schedule(offers: Sequence[Offer], overhead: float) -> tuple[list[int], list[float]]:
    """For 0 to MAX_TILE + 1 rows left: the pass to run next, and the cycles of all that are left.

    `overhead` is what each pass costs besides its multiply.
    """
    chosen, cycles = [0], [0.0]
    for rows in range(1, MAX_TILE + 1):
        totals = [o.cycles + overhead + cycles[max(0, rows - o.rows)] for o in offers]
        # Of equal plans, prefer the one that starts with the widest pass.
        best = min(range(len(offers)), key=lambda at: (round(totals[at]), -offers[at].rows))
        chosen.append(best)
        cycles.append(totals[best])
    per_row = [(o.cycles + overhead) / o.rows for o in offers]
    return [*chosen, per_row.index(min(per_row))], cycles
