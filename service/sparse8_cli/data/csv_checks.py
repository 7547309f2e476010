"""Checks for numbers in a CSV that may not be samples: a header, a totals row or a row index."""

from collections.abc import Sequence

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.spec import Array
from sparse8_cli.data.number_formats import BETWEEN, Record

# With fewer values than these, a sample too often has the pattern by chance.
_FEWEST_EVENLY_SPACED = 3
_FEWEST_IN_ORDER = 8
_FEWEST_ROUNDED = 3


def counts_rows(column: Array) -> bool:
    return len(column) > 2 and column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def refuse_numeric_header(table: Array, records: Sequence[Record]) -> None:
    """Columns may be named by position, year or wavelength."""
    if len(table) > 1 and _stands_out(table):
        line, text = records[0]
        start = ", ".join(text.split(BETWEEN)[:4])
        raise FormatError(
            f"line {line} starts {shown(start)}, and may be a sample or the columns' names; "
            "say which with --header or --no-header"
        )


def _stands_out(table: Array) -> bool:
    first, rest = table[0], table[1:]
    if not np.isfinite(table).all():
        return False
    if len(first) > 1 and np.array_equal(first, np.arange(len(first))):
        return True
    if _is_axis(first) and not _is_axis(rest[0]):
        return True
    whole, distinct = table == np.rint(table), len(np.unique(first)) == len(first)
    return bool(distinct and whole[0].all() and rest.size >= 8 and whole[1:].mean() < 0.1)


def _is_axis(row: Array) -> bool:
    steps = np.diff(row)
    if len(row) < _FEWEST_EVENLY_SPACED or not ((steps > 0).all() or (steps < 0).all()):
        return False
    return len(row) >= _FEWEST_IN_ORDER or bool(np.allclose(steps, steps[0], atol=0))


def refuse_totals(table: Array, line: int) -> None:
    """A last row with no label, that sums or averages the others as closely as it is shown."""
    above, last = table[:-1], table[-1]
    may_be_rounded = np.count_nonzero(last) >= _FEWEST_ROUNDED
    if len(above) < (2 if may_be_rounded else 3) or not last.any():
        return
    if not np.isfinite(table).all() or (above == last).all(axis=1).any():
        return
    share = 0.01 if may_be_rounded else 1e-9
    with np.errstate(over="ignore", invalid="ignore"):
        candidates = {
            "sum": (above.sum(axis=0), abs(last)),
            "mean": (above.mean(axis=0), above.std(axis=0)),
        }
        for name, (summary, scale) in candidates.items():
            if (abs(last - summary) <= share * (scale + np.median(scale))).all():
                raise FormatError(
                    f"line {line} is the {name} of the rows above it; "
                    "delete it or, if it is a sample, move it up"
                )
