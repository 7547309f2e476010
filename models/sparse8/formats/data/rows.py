"""From a CSV's bytes to its rows of cells."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from sparse8.errors import FormatError
from sparse8.formats.data.spelling import BETWEEN

# A comma may also be a decimal mark, and a space may pad or group, so those two come last.
_DELIMITERS = ";\t|, "
_LINES_SAMPLED = 50


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Stripped, and without the empty ones at the end."""


def split(data: bytes) -> tuple[Iterator[Row], str]:
    """The rows that hold anything, and the delimiter."""
    # Numbers are ASCII, so another code page can garble only the names.
    text = data.decode("utf-8-sig", errors="replace")
    if "\0" in text or BETWEEN in text:
        raise FormatError("it is not UTF-8 text; it must be a .npy, a .npz, or a CSV in UTF-8")
    lines = io.StringIO(text, newline=None).readlines()
    # numpy.savetxt starts a comment like this.
    lines = ["\n" if line.startswith("# ") else line for line in lines]
    delimiter = _delimiter(lines)
    return _rows(lines, delimiter), delimiter


def _delimiter(lines: list[str]) -> str:
    """The first that most rows have between two cells. Titles and names may hold any."""
    sample = [line for line in lines if re.search(r"\d", line)][-_LINES_SAMPLED:]
    sample = [re.sub(r'"[^"]*"', "0", line).strip(" \n") for line in sample]
    for delimiter in _DELIMITERS:
        # A tab may pad the cells that commas part.
        pattern = r"(?<![,\s])\t(?!\s*,)" if delimiter == "\t" else re.escape(delimiter)
        found = [re.search(pattern, line) is not None for line in sample]
        if 2 * sum(found) > len(found) or (2 * sum(found) == len(found) > 0 and found[-1]):
            return delimiter
    return ","


def _rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(reader.line_num, cells)
    except csv.Error as cause:
        raise FormatError(f"line {reader.line_num} is not valid CSV ({cause})") from None
