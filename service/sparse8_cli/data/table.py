"""The table reader: from a delimited file's bytes to its rows, whether of numbers or of texts."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple

from sparse8.errors import FormatError, shown

if TYPE_CHECKING:
    from _csv import Reader

#: In order of preference: a comma may also be a decimal separator, or part of a sentence.
DELIMITERS = ";\t|,"
#: The delimiter of a table with one column. No text holds it.
NO_DELIMITER = "\x1f"
#: How far down a header may be, below titles and export details.
MOST_TITLE_ROWS = 20
TOTALS_LABEL = re.compile(r"(grand |sub-?)?(totals?|sum|mean|average)( \(.*\))?:?", re.I)
_LINES_SAMPLED = 200
_QUOTED = re.compile(r'"[^"]*"')
_MOST_LISTED = 20


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Stripped, and without the empty ones at the end."""
    width: int
    """The number of cells, with the empty ones."""


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark says. Every kind of line end becomes a newline."""
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    # Concatenated files have a mark at each seam.
    return io.StringIO(text.replace("\ufeff", ""), newline=None).read()


def find_delimiter(
    text: str, is_header: Callable[[list[str]], bool], candidates: str = DELIMITERS
) -> str:
    """Of the delimiters that most rows have, the one that reveals a header, or else the first."""
    if stated := re.match(r'"?sep=([^"\n])"?\n', text):  # as Excel reads it
        return stated[1]
    lines = list(islice(filter(_has_content, io.StringIO(text)), _LINES_SAMPLED))
    unquoted = [line.strip(" ") for line in _QUOTED.sub("0", "".join(lines)).split("\n") if line]
    # Titles may hold any delimiter, or none.
    body = unquoted[len(unquoted) // 2 :]
    common = [delimiter for delimiter in candidates if _is_in_most(body, delimiter)]
    for delimiter in common:
        top = (split_loosely(line, delimiter) for line in lines[:MOST_TITLE_ROWS])
        if any(len(cells) > 1 and is_header(cells) for cells in top):
            return delimiter
    return common[0] if common else NO_DELIMITER


def _has_content(line: str) -> bool:
    return bool(line.strip(f"{DELIMITERS} \n"))


def _is_in_most(lines: Sequence[str], delimiter: str) -> bool:
    # A tab beside a comma only pads a cell.
    pattern = r"(?<!,)(?<!, )\t(?! ?,)" if delimiter == "\t" else re.escape(delimiter)
    found = [re.search(pattern, line) is not None for line in lines]
    return 2 * sum(found) > len(found) or (2 * sum(found) == len(found) > 0 and found[-1])


def split_loosely(line: str, delimiter: str) -> list[str]:
    return [cell.strip(' "\t\n') for cell in line.split(delimiter)]


def read_rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything."""
    text = re.sub(r'\A"?sep=."?\n', "\n", text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Tab-separated files are often written with no quoting, so a text may start with a quote.
    may_be_unquoted = delimiter in ("\t", NO_DELIMITER) and '"' in text
    is_unquoted = may_be_unquoted and not _is_valid_csv(text, delimiter)
    reader = _reader(text, delimiter, csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL)
    line = 1
    try:
        for record in reader:
            for offset, cells in enumerate(_unmerged(record, delimiter, line)):
                stripped = list(map(str.strip, cells))
                while stripped and not stripped[-1]:
                    stripped.pop()
                if stripped:
                    yield Row(line + offset, stripped, len(cells))
            line = reader.line_num + 1
    except csv.Error as cause:
        raise FormatError(
            f"line {line} is not valid CSV ({cause}); put quotes around the whole cell, "
            "and double each quote inside it"
        ) from None


def _reader(text: str, delimiter: str, quoting: Literal[0, 3]) -> "Reader":
    lines = (line.rstrip(" \n") + "\n" for line in io.StringIO(text))
    return csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )


def _is_valid_csv(text: str, delimiter: str) -> bool:
    try:
        deque(_reader(text, delimiter, csv.QUOTE_MINIMAL), maxlen=0)
    except csv.Error:
        return False
    return True


def _unmerged(cells: list[str], delimiter: str, line: int) -> list[list[str]]:
    """Two stray quotes make one cell of all the rows between them."""
    joined = delimiter.join(cells)
    if len(cells) == 1 or "\n" not in joined:
        return [cells]
    lines = list(filter(None, joined.split("\n")))
    # In a sentence, a space follows a comma.
    separator = re.compile("\t" if delimiter == "\t" else f"{re.escape(delimiter)}(?! )")
    if any(len(separator.findall(each)) != len(cells) - 1 for each in lines):
        return [cells]
    if delimiter != "\t":
        raise FormatError(
            f"a quote on line {line} runs over {len(lines)} lines that each look like a row; "
            "put quotes around each whole cell, and double each quote inside it"
        )
    return [each.split(delimiter) for each in lines]


def most_common(counts: Iterable[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def name_key(name: str) -> str:
    """Equal for two spellings of a column's name. skl2onnx writes `Size (cm)` as `Size__cm_`."""
    return re.sub(r"\W", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(shown, names[:_MOST_LISTED])) + more
