"""Numbers as spreadsheets write them: with a decimal point or comma, and thousands in groups."""

import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.spec import Array

MARKS = {"point": ".", "comma": ","}
#: Separates a record's cells. No number holds it.
BETWEEN = "\x1f"
_MINUS = "\N{MINUS SIGN}"
_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_OTHER = {".": ",", ",": "."}


class Record(NamedTuple):
    """A row's cells as one string, which takes a fraction of the memory of a list of them."""

    line: int
    text: str


def _number(mark: str) -> str:
    whole = rf"[1-9]\d{{0,2}}(?:[{_OTHER[mark]}{_SPACERS}]\d{{3}})+|\d+"
    return rf"[-+{_MINUS}]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


_NUMBER = {mark: re.compile(_number(mark), re.ASCII) for mark in _OTHER}
_RECORD = {
    mark: re.compile(rf"{_number(mark)}(?:{BETWEEN}{_number(mark)})*+", re.ASCII) for mark in _OTHER
}
_PLAIN_RECORD = re.compile(rf"[-+.eE0-9{BETWEEN}]*")
_TO_PYTHON = {
    mark: str.maketrans(mark + _MINUS, ".-", other + _SPACERS) for mark, other in _OTHER.items()
}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def parse(records: Sequence[Record], columns: Sequence[str], mark: str) -> Array:
    """`columns` holds what a message calls each column."""
    table = np.empty((len(records), len(columns)))
    for index, record in enumerate(records):
        text = record.text
        # Most files are plain, and that is far quicker to check.
        if not (mark == "." and _PLAIN_RECORD.fullmatch(text)):
            if not _RECORD[mark].fullmatch(text):
                _refuse(record, columns, mark)
            text = text.translate(_TO_PYTHON[mark])
        try:
            table[index] = list(map(float, text.split(BETWEEN)))
        except ValueError:
            _refuse(record, columns, mark)
    return table


def _refuse(record: Record, columns: Sequence[str], mark: str) -> NoReturn:
    cells = zip(columns, record.text.split(BETWEEN), strict=True)
    column, cell = next(pair for pair in cells if not _NUMBER[mark].fullmatch(pair[1]))
    place = f"line {record.line}, column {column}"
    if not cell:
        raise FormatError(f"{place} is empty; fill it in, or delete the row")
    if is_number(cell):
        raise FormatError(
            f"{place} is {shown(cell)}, but the decimal separator is {mark!r}; "
            "write every number with the same one"
        )
    raise FormatError(
        f"{place} is {shown(cell)}; it must be a plain number. "
        "If the column is not an input, leave it out with --skip-column"
    )


def decimal_mark(records: Sequence[Record], delimiter: str) -> str:
    """The mark that the numbers prove. `1.234` proves none, as it may be over a thousand."""
    used = [mark for mark in _OTHER if any(mark in record.text for record in records)]
    # Where the decimal separator is a comma, spreadsheets separate cells with semicolons or tabs.
    if not used or (used == ["."] and delimiter not in ";\t"):
        return "."
    doubtful: dict[str, tuple[int, str]] = {}
    proven = None
    for line, text in records:
        for cell in text.split(BETWEEN):
            held = [mark for mark in used if mark in cell]
            fitting = [mark for mark in _OTHER if held and _NUMBER[mark].fullmatch(cell)]
            if len(fitting) == 2:
                doubtful.setdefault(held[0], (line, cell))
            elif fitting:
                proven = proven or fitting[0]
                # With both marks in use, a typing slip must not pass for a group of thousands.
                if len(used) == 1 or _OTHER[fitting[0]] in cell:
                    return fitting[0]
    suspects = [found for mark, found in doubtful.items() if mark != proven]
    if not suspects:
        return proven or "."
    line, cell = suspects[0]
    readings = (f"{float(cell.translate(table)):.15g}" for table in _TO_PYTHON.values())
    raise FormatError(
        f"line {line} has {shown(cell)}, which may be {' or '.join(readings)}; "
        "say which with --decimal point or --decimal comma"
    )
