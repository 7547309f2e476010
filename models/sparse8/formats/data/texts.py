"""Sample texts: one a line, or in a column of a CSV or JSON file."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

from sparse8.advice import warn
from sparse8.errors import FormatError, shown
from sparse8.formats.contents import blaming

#: One text, or two for a model that compares them.
Sample = tuple[str, ...]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TEXT_COLUMN = re.compile(r"(text|sentence|review|content|body|document|passage|tweet)s?", re.I)
_FIRST_COLUMN = re.compile(r"query|question|premise|(sentence|text)_?[1a]", re.I)
_ROWS_SAMPLED = 200
#: A column with no more values than this, over many rows, holds labels.
_MOST_LABELS = 10


def read_texts(path: str | PathLike[str], pairs: bool = False) -> list[Sample]:
    """Each distinct sample once. `pairs` says that the model usually takes two texts."""
    data, suffix = Path(path).read_bytes(), Path(path).suffix.lower()
    with blaming(shown(str(path))):
        text = _decoded(data)
        if not text.strip():
            raise FormatError("it has no text; it must have one text a line")
        if suffix in (".json", ".jsonl", ".ndjson"):
            samples = _columns(*_records(text), pairs)
        elif suffix in (".csv", ".tsv"):
            samples = _columns(*_table(text), pairs)
        else:
            samples = _lines(text)
        found = list(dict.fromkeys(sample for sample in samples if all(sample)))
        if not found:
            raise FormatError("it has no text; it must have one text a line")
    if pairs and len(found[0]) == 1:
        warn("this kind of model usually takes two texts; for those, part them with a tab")
    return found


def _decoded(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        raise FormatError("it is not text, or is UTF-16 with no byte order mark; save it as UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise FormatError(f"line {line} is not {name}; save the file as UTF-8") from None
    # Joined files have a mark at each seam.
    return io.StringIO(text.replace("\ufeff", ""), newline=None).read()


def _lines(text: str) -> list[Sample]:
    """If every line has one tab, it parts two texts, or a text and its label."""
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    if any(line.count("\t") != 1 for line in lines):
        return [(line,) for line in lines]
    rows = [list(map(str.strip, line.split("\t"))) for line in lines]
    is_pair = all(_is_prose(list(column)) for column in zip(*rows, strict=True))
    return list(map(tuple, rows)) if is_pair else _columns(["1", "2"], rows, False)


def _is_prose(cells: list[str]) -> bool:
    is_label = len(set(cells)) <= _MOST_LABELS and not any(" " in cell for cell in cells)
    return not is_label and 2 * sum(any(map(str.isalpha, cell)) for cell in cells) > len(cells)


def _table(text: str) -> tuple[list[str], list[list[str]]]:
    """The columns' names, and the rows."""
    if hint := re.match(r"sep=(.)\n", text):
        text = text[hint.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    tables = [_rows(text, delimiter) for delimiter in (hint[1] if hint else "\t;,|")]
    rows = max(tables, key=_regularity)
    width = _usual_width(rows)
    if _regularity(rows) < 0.9:  # one column, whose texts may hold any delimiter
        quoted = _rows(text, "\0")
        rows, width = quoted, 1
    start = next(at for at, row in enumerate(rows) if len(row) == width)  # after any title
    first, *rest = rows = rows[start:]
    if ragged := [row for row in rows if any(row[width:])]:
        raise FormatError(
            f"the row {shown(ragged[0])} has {len(ragged[0])} cells, and most have {width}; "
            "put quotes around a text that holds the delimiter"
        )
    rows = [(row + [""] * width)[:width] for row in rows]
    is_named = any(_TEXT_COLUMN.fullmatch(x) or _FIRST_COLUMN.fullmatch(x) for x in first)
    is_terse = rest and 3 * max(map(len, first)) < sum(max(map(len, x)) for x in rest) / len(rest)
    if is_named or (width > 1 and is_terse):
        return first, rows[1:]
    return [str(at + 1) for at in range(width)], rows


def _rows(text: str, delimiter: str) -> list[list[str]]:
    # Tab-separated text often has quotes that mean nothing, and then fails to parse strictly.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True)
        try:
            rows = [list(map(str.strip, row)) for row in reader]
        except csv.Error:
            continue
        return [row for row in rows if any(row)] or [[""]]
    raise FormatError(f"line {reader.line_num} is not valid CSV")


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows[:_ROWS_SAMPLED])).most_common(1)[0][0]


def _regularity(rows: list[list[str]]) -> float:
    """The share of rows that have the usual width, if that is several cells."""
    width, sample = _usual_width(rows), rows[:_ROWS_SAMPLED]
    return sum(len(row) == width > 1 for row in sample) / len(sample)


def _records(text: str) -> tuple[list[str], list[list[str]]]:
    """From one JSON list, or a value a line. Each is a text, a list of them or an object."""
    items: list[Any] = []
    decoder, position, space = json.JSONDecoder(), 0, re.compile(r"\s*")
    try:
        while (position := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            item, position = decoder.raw_decode(text, position)
            items.append(item)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({error})") from None
    if len(items) == 1 and isinstance(items[0], list):
        items = items[0]
    records = [
        x if isinstance(x, dict) else dict(enumerate(x if isinstance(x, list) else [x], 1))
        for x in items
    ]
    keys = list(dict.fromkeys(key for record in records[:_ROWS_SAMPLED] for key in record))
    cells = ([record.get(key) for key in keys] for record in records)
    return list(map(str, keys)), [list(map(_text, row)) for row in cells]


def _text(value: Any) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return value.strip().encode(errors="replace").decode() if isinstance(value, str) else ""


def _columns(names: list[str], rows: list[list[str]], pairs: bool) -> list[Sample]:
    """The column that is named as text, or else the longest. For pairs, the two longest."""
    columns = [[row[at] for row in rows] for at in range(len(names))]
    prose = [at for at, cells in enumerate(columns) if _is_prose(list(filter(None, cells)))]
    if not prose:
        raise FormatError("none of its columns holds texts")
    named = {at: bool(_TEXT_COLUMN.fullmatch(names[at])) for at in prose}
    prose.sort(key=lambda at: (named[at], sum(map(len, columns[at]))), reverse=True)
    chosen = sorted(prose[: 1 + pairs], key=lambda at: (not _FIRST_COLUMN.fullmatch(names[at]), at))
    if len(names) > len(chosen) and not all(map(named.get, chosen)):
        warn(f"the texts are taken from column {' and '.join(shown(names[at]) for at in chosen)}")
    return list(zip(*(columns[at] for at in chosen), strict=True))
