"""A CSV of numeric samples: its header, the columns that are inputs, and their values."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from sparse8.errors import FormatError, ParameterError, shown
from sparse8.spec import Array
from sparse8_cli.data import csv_checks, number_formats, table
from sparse8_cli.data.number_formats import BETWEEN, MARKS, Record, is_number
from sparse8_cli.data.table import Row, listed, most_common, name_key
from sparse8_cli.options.data import DataOptions

_ROWS_SAMPLED = 200
_MISSING = re.compile(r"n/?a|nan|null|none|inf(inity)?|true|false|err:\d+|#\w.*[!?a]", re.I)
_INDEX_NAME = re.compile(r"id|index|idx|row|#|no\.?|nr\.?", re.I)
# What pandas and R put above their index, and what pandas reads that back as.
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?")


class NumericTable(NamedTuple):
    values: Array
    """One row of float64 for each sample."""
    names: tuple[str, ...]
    """Of the columns of `values`. Empty unless each has a name of its own."""


def read(
    data: bytes, features: int | None, wanted: Sequence[str], options: DataOptions
) -> NumericTable:
    """`features` is how many columns the model takes, and `wanted` their names, where known."""
    # Numbers are ASCII, so another code page can garble only names, which then match none.
    text = table.decode(data, errors="replace")
    if "\0" in text or BETWEEN in text:
        raise FormatError("it is not text; it must be a .npy, a .npz, or a CSV")
    text = _without_comments(text)
    keys = set(map(name_key, wanted))
    delimiter = table.find_delimiter(text, partial(_has_names, keys), f"{table.DELIMITERS} ")
    rows = table.read_rows(text, delimiter)
    header, first_rows = _split_header(list(islice(rows, _ROWS_SAMPLED)), keys, options.header)
    names = header.cells if header else [""] * most_common(len(row.cells) for row in first_rows)
    kept = _unskipped(names, first_rows, options.skip_columns or ())
    is_by_name = bool(header and wanted)
    if is_by_name:
        kept = _match_names(names, kept, wanted)
    else:
        kept = _without_index(names, kept, header is not None, options.index)
    labels = [shown(names[column]) if names[column] else str(column + 1) for column in kept]
    records = _records(chain(first_rows, rows), len(names), kept)

    if options.decimal:
        mark = MARKS[options.decimal]
    else:
        mark = number_formats.decimal_mark(records, delimiter)
    values = number_formats.parse(records, labels, mark)

    if header is None and options.header is None:
        csv_checks.refuse_numeric_header(values, records)
    csv_checks.refuse_totals(values, records[-1].line)
    if is_by_name:
        return NumericTable(values, tuple(wanted))
    if options.index is None and len(kept) > 1:
        _refuse_index(values[:, 0], names[kept[0]], labels[0])
    if features is not None and len(kept) != features:
        raise FormatError(_wrong_width(values, labels, features))
    found = tuple(names[column] for column in kept)
    return NumericTable(values, found if all(found) and len(set(found)) == len(found) else ())


def _without_comments(text: str) -> str:
    """numpy.savetxt starts a comment with `# `, and writes its header as the last one on top."""
    top = re.match(r"(?:# .*\n)*# (.*)\n", text)
    if top and not any(map(is_number, re.split(r"[\s,;|]+", top[1]))):
        text = "\n" * (top[0].count("\n") - 1) + text[top.start(1) :]
    return re.sub(r"(?m)^# .*", "", text)


def _has_names(keys: set[str], cells: Sequence[str]) -> bool:
    """Whether a row has most of the model's column names. A sample may hold some of 0, 1, 2."""
    found = [cell for cell in cells if name_key(cell) in keys]
    if all(map(is_number, found)):
        return len(keys) > 1 and set(map(name_key, found)) == keys
    return 2 * len(found) > len(keys)


def _is_words(row: Row) -> bool:
    """Whether a row can only be a title or a header, and not a damaged sample."""
    if any(map(is_number, row.cells)):
        return False
    return any(re.match(r"\W*[^\W\d]", cell) and not _MISSING.fullmatch(cell) for cell in row.cells)


def _split_header(
    rows: list[Row], keys: set[str], stated: bool | None
) -> tuple[Row | None, list[Row]]:
    """The header if there is one, and the samples below. Whatever is above it is a title."""
    start = _first_sample(rows)
    above, body = rows[:start], rows[start:]
    if stated is not False:
        for at, row in enumerate(rows[: min(start + 1, len(rows) - 1)]):
            if _has_names(keys, row.cells):
                return row, _below_units(row, rows[at + 1 :], keys)
    width = most_common(len(row.cells) for row in body)
    if above and (header := _header_among(above, width)):
        return header, body
    if len(body) > 1 and (stated or (stated is None and _is_pandas_header(body))):
        return body[0], body[1:]
    if stated:
        raise FormatError("it has no row below its header")
    if above and keys and stated is None:
        raise FormatError(
            f"line {above[-1].line} has {len(above[-1].cells)} cells, and the rows have {width}; "
            "name each column or, to take them in the model's order, give --no-header"
        )
    return None, body


def _below_units(header: Row, rows: list[Row], keys: set[str]) -> list[Row]:
    """A row of units has words in the model's columns. A sample that lacks its values has none."""
    pairs = zip(header.cells, rows[0].cells, strict=False)
    cells = [cell for name, cell in pairs if name_key(name) in keys]
    has_units = len(rows) > 1 and _is_words(rows[0]._replace(cells=cells))
    return rows[1:] if has_units else rows


def _first_sample(rows: list[Row]) -> int:
    counts = [sum(map(is_number, row.cells)) for row in rows]
    if not any(counts):
        samples = [row for row in rows if not _is_words(row)] or rows[1:]
        found = f" (line {samples[0].line} is {shown(samples[0].cells)})" if samples else ""
        raise FormatError(f"it has no row of plain numbers{found}")
    usual = most_common(filter(None, counts))
    start = next(index for index, count in enumerate(counts) if 2 * count > usual)
    # A row that may be a damaged sample is kept, so that it is refused and not lost.
    while start and not _is_words(rows[start - 1]):
        start -= 1
    return start


def _header_among(above: list[Row], width: int) -> Row | None:
    """Group names above a header repeat or leave gaps, and units below it are shorter."""

    def fullness(row: Row) -> tuple[int, int]:
        return len(set(filter(None, row.cells))), sum(map(len, row.cells))

    last = above[-1]
    if len(above) == 1 or above[-2].line < last.line - 1 or width == 1:
        return last if len(last.cells) >= width else None
    return max((row for row in above[-2:] if len(row.cells) >= width), key=fullness, default=None)


def _is_pandas_header(body: Sequence[Row]) -> bool:
    """pandas numbers the columns from 0, and gives every float a point: `0.0`, never `0`."""
    first, *rest = (row.cells for row in body)
    if len(first) > 1 and _UNNAMED.fullmatch(first[0]) and all(cells[0] for cells in rest):
        return first[1:] == [str(column) for column in range(len(first) - 1)]
    numbered = len(first) > 1 and first == [str(column) for column in range(len(first))]
    return numbered and not any(cell.lstrip("-").isdecimal() for cells in rest for cell in cells)


def _unskipped(names: list[str], first_rows: Sequence[Row], skips: Sequence[str]) -> list[int]:
    skipped = {column for skip in skips for column in _columns_named(skip, names)}
    filled = {column for row in first_rows for column, cell in enumerate(row.cells) if cell}
    # A table may start anywhere on its sheet.
    margin = min(filled | {column for column, name in enumerate(names) if name})
    kept = [column for column in range(margin, len(names)) if column not in skipped]
    if not kept:
        raise ParameterError("--skip-column leaves no column")
    return kept


def _columns_named(skip: str, names: list[str]) -> list[int]:
    if skip and skip in names:
        return [column for column, name in enumerate(names) if name == skip]
    if re.fullmatch(r"[0-9]{1,9}", skip) and 1 <= int(skip) <= len(names):
        return [int(skip) - 1]
    known = f", or one of {listed(list(filter(None, names)))}" if any(names) else ""
    raise ParameterError(
        f"--skip-column is {shown(skip)}; it must be a position from 1 to {len(names)}{known}"
    )


def _match_names(names: list[str], kept: list[int], wanted: Sequence[str]) -> list[int]:
    """The position of each wanted column. Its exact name comes before another spelling."""
    exact, loose, wanted_names = defaultdict(list), defaultdict(list), set(wanted)
    for column in kept:
        exact[names[column]].append(column)
        if names[column] not in wanted_names:
            loose[name_key(names[column])].append(column)
    found = {name: exact.get(name) or loose.pop(name_key(name), []) for name in wanted}
    if missing := [name for name in wanted if not found[name]]:
        raise FormatError(
            f"it lacks the model's column{'s' * (len(missing) > 1)} {listed(missing)}; "
            f"it has {listed([names[column] for column in kept])}"
        )
    if repeated := [name for name in wanted if len(found[name]) > 1]:
        raise FormatError(
            f"it has several columns named {listed(repeated)}; "
            "leave out the wrong ones, by position, with --skip-column"
        )
    return [found[name][0] for name in wanted]


def _without_index(
    names: list[str], kept: list[int], has_header: bool, stated: bool | None
) -> list[int]:
    start = 1 if stated else 0
    if has_header and stated is not False:
        while start < len(kept) - 1 and _UNNAMED.fullmatch(names[kept[start]]):
            start += 1
    if start == len(kept):
        raise ParameterError("--index leaves no column")
    return kept[start:]


def _refuse_index(column: Array, name: str, label: str) -> None:
    if _INDEX_NAME.fullmatch(name) or csv_checks.counts_rows(column):
        raise FormatError(
            f"column {label} may be a row index or an input; "
            "leave it out with --index, or keep it with --no-index"
        )


def _records(body: Iterable[Row], width: int, kept: list[int]) -> list[Record]:
    records: list[Record] = []
    last = max(kept)
    for line, cells, row_width in body:
        label = next(filter(None, cells))
        if records and table.TOTALS_LABEL.fullmatch(label):
            raise FormatError(f"line {line} is headed {shown(label)}, so is no sample; delete it")
        # A row that lacks a cell has the others under the wrong names.
        if not last < len(cells) <= width or row_width < width:
            raise FormatError(
                f"line {line} ends at column {len(cells)}, with {shown(cells[-1])}, but the table "
                f"has {width} columns; every row must have a number in each"
            )
        records.append(Record(line, BETWEEN.join([cells[column] for column in kept])))
    return records


def _wrong_width(values: Array, labels: list[str], features: int) -> str:
    height, width = values.shape
    problem = f"it has {width} column{'s' * (width > 1)} of numbers, but the model takes {features}"
    if height == features and width < features:
        return f"{problem}. Each sample must be a row, not a column"
    if width > features:
        return (
            f"{problem}. They run from {labels[0]} to {labels[-1]}; "
            "leave out any that is not an input with --skip-column"
        )
    return problem
