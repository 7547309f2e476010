"""Finds the table of samples in a CSV, among its titles, header and row labels."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from sparse8.advice import warn
from sparse8.errors import FormatError, ParameterError, shown
from sparse8.formats.data import lookalikes, rows, spelling
from sparse8.formats.data.rows import Row
from sparse8.formats.data.spelling import BETWEEN, MARKS, Record, is_number
from sparse8.spec import values
from sparse8.spec.values import Array

_ROWS_SAMPLED = 200
_MISSING = re.compile(r"n/?a|nan|null|none|inf(inity)?|true|false|err:\d+|#\w.*[!?a]", re.I)
_SUMMARY = re.compile(r"(grand |sub-?)?(totals?|sum|mean|average|all)\b", re.I)
_INDEX_NAME = re.compile(r"id|index|idx|row|#|no\.?|nr\.?", re.I)
# What pandas and R put above their row labels, and what pandas reads that back as.
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?")


@dataclass(frozen=True)
class CsvOptions:
    """Answers to what a CSV can leave open."""

    header: bool | None = None
    """Whether a first row of numbers names the columns."""
    decimal: str | None = None
    """`point` or `comma`."""
    skip_columns: Sequence[str] = ()
    """Names, or positions from 1."""


def read(data: bytes, features: int | None, options: CsvOptions) -> Array:
    """One row of float64 for each sample. `features` is how many the model takes, if known."""
    remaining, delimiter = rows.split(data)
    header, first_rows = _part_header(list(islice(remaining, _ROWS_SAMPLED)), options.header)
    width = _usual(len(row.cells) for row in first_rows)
    names = _names(header, width)
    kept = _input_columns(names, first_rows, features, options.skip_columns, header is not None)
    labels = [shown(names[column]) if names[column] else str(column + 1) for column in kept]
    records = _records(chain(first_rows, remaining), len(names), kept)

    if options.decimal is None:
        mark = spelling.decimal_mark(records, delimiter)
    else:
        mark = MARKS[values.choice(options.decimal, "decimal", MARKS, ParameterError)]
    table = spelling.parse(records, labels, mark)

    if header is None and options.header is None:
        lookalikes.refuse_numeric_header(table, records)
    lookalikes.refuse_totals(table, records[-1].line)
    if features is not None and len(kept) != features:
        raise FormatError(_wrong_width(table, labels, features))
    if lookalikes.counts_rows(table[:, 0]) and len(kept) > 1:
        warn(f"column {labels[0]} counts the rows, and is read as an input all the same")
    return table


def _usual(counts: Iterable[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def _is_words(row: Row) -> bool:
    """Whether a row can only be a title or a header, and not a sample gone wrong."""
    if any(map(is_number, row.cells)):
        return False
    return any(re.match(r"\W*[^\W\d]", cell) and not _MISSING.fullmatch(cell) for cell in row.cells)


def _part_header(first_rows: list[Row], stated: bool | None) -> tuple[Row | None, list[Row]]:
    """The header if there is one, and the rows below. Whatever is above it is a title."""
    counts = [sum(map(is_number, row.cells)) for row in first_rows]
    if not any(counts):
        samples = [row for row in first_rows if not _is_words(row)] or first_rows[1:]
        found = f" (line {samples[0].line} is {shown(samples[0].cells)})" if samples else ""
        raise FormatError(f"it holds no row of plain numbers{found}")
    usual = _usual(filter(None, counts))
    start = next(index for index, count in enumerate(counts) if 2 * count > usual)
    width = _usual(len(row.cells) for row in first_rows[start:])
    # A row that may be a damaged sample is kept, so that it is refused and not lost.
    while start and not _is_words(first_rows[start - 1]):
        start -= 1
    above, body = first_rows[:start], first_rows[start:]
    if above and len(above[-1].cells) >= width:
        return above[-1], body
    if len(body) > 1 and (stated or (stated is None and _is_pandas_header(body))):
        return body[0], body[1:]
    if stated:
        raise FormatError("it holds no row below its header")
    return None, body


def _is_pandas_header(body: Sequence[Row]) -> bool:
    """pandas numbers the columns from 0, and gives every float a point: `0.0`, never `0`."""
    first, *rest = (row.cells for row in body)
    if len(first) > 1 and _UNNAMED.fullmatch(first[0]) and all(cells[0] for cells in rest):
        return first[1:] == [str(column) for column in range(len(first) - 1)]
    numbered = len(first) > 1 and first == [str(column) for column in range(len(first))]
    return numbered and not any(cell.lstrip("-").isdecimal() for cells in rest for cell in cells)


def _names(header: Row | None, width: int) -> list[str]:
    return header.cells if header and len(header.cells) >= width else [""] * width


def _input_columns(
    names: list[str],
    first_rows: Sequence[Row],
    features: int | None,
    skips: Sequence[str],
    has_header: bool,
) -> list[int]:
    skipped = {column for skip in skips for column in _columns_named(skip, names)}
    filled = {column for row in first_rows for column, cell in enumerate(row.cells) if cell}
    # A table may start anywhere on its sheet.
    margin = min(filled | {column for column, name in enumerate(names) if name})
    kept = [column for column in range(margin, len(names)) if column not in skipped]
    while has_header and len(kept) > 1 and _UNNAMED.fullmatch(names[kept[0]]):
        del kept[0]
    if features and len(kept) == features + 1 and _INDEX_NAME.fullmatch(names[kept[0]]):
        warn(f"column {shown(names[kept.pop(0)])} is taken for row labels, and left out")
    if not kept:
        raise ParameterError("--skip-column leaves no column")
    return kept


def _columns_named(skip: str, names: list[str]) -> list[int]:
    if skip and skip in names:
        return [column for column, name in enumerate(names) if name == skip]
    if re.fullmatch(r"[0-9]{1,9}", skip) and 1 <= int(skip) <= len(names):
        return [int(skip) - 1]
    known = f", or one of {shown(list(filter(None, names)))}" if any(names) else ""
    raise ParameterError(
        f"--skip-column is {shown(skip)}; it must be a position from 1 to {len(names)}{known}"
    )


def _records(body: Iterable[Row], width: int, kept: list[int]) -> list[Record]:
    records: list[Record] = []
    for line, cells in body:
        label = next(filter(None, cells))
        if records and _SUMMARY.match(label):
            raise FormatError(f"line {line} is headed {shown(label)}, and is no sample; delete it")
        if not kept[-1] < len(cells) <= width:
            raise FormatError(
                f"line {line} ends at column {len(cells)}, with {shown(cells[-1])}, but the table "
                f"has {width} columns; every row must have a number in each"
            )
        records.append(Record(line, BETWEEN.join([cells[column] for column in kept])))
    return records


def _wrong_width(table: Array, labels: list[str], features: int) -> str:
    height, width = table.shape
    problem = f"it has {width} column{'s' * (width > 1)} of numbers, but the model takes {features}"
    if width > features and lookalikes.counts_rows(table[:, 0]):
        return f"{problem}. Column {labels[0]} counts the rows: leave it out with --skip-column"
    if height == features:
        return f"{problem}. Each sample must be a row, not a column"
    if width > features:
        return (
            f"{problem}. They run from {labels[0]} to {labels[-1]}; "
            "leave out any that is no input with --skip-column"
        )
    return problem
