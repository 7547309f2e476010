"""A file of texts: one on each line, or in a column of a table or of JSON records."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sparse8.errors import FormatError, ParameterError, blaming, shown
from sparse8_cli.data import json_records, table, text_columns
from sparse8_cli.data.table import MOST_TITLE_ROWS, NO_DELIMITER, Row, name_key
from sparse8_cli.data.text_columns import is_position, is_text_name

Sample = tuple[str, ...]
"""One text, or a pair."""

_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_TABLE_SUFFIXES = ".csv", ".tsv"
#: Up to three words, with no punctuation of a sentence.
_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]{0,40}( [\w()#-]{1,20}){0,2}(?<!\.)")
#: A label or an id at either end of a line, as in `1,Good film` and `Good film,pos`.
_LABELLED = re.compile(r"^\d+[,;|] |^[\w.-]+[,;|]\S|[,;|]([\w-]+| \d+)$", re.ASCII)
_FASTTEXT_LABELS = re.compile(r"^(__label__\S+\s+)+")
_NO_TEXT = "it has no text; it must have one text on each line"


class _Found(NamedTuple):
    place: str
    """The line or the record, for a message."""
    cells: Sequence[Any]


def read_texts(
    path: Path,
    columns: Sequence[str] | None = (),
    pairs: bool | None = False,
    keep_empty: bool = False,
) -> list[Sample]:
    """The file's samples in order, with repeats.

    `columns` are the values of `--text-column`. `pairs` says whether the model takes text pairs;
    None if it takes either. A record with no text is skipped, unless `keep_empty` says that each
    record must have its result: then it is refused.
    """
    columns = columns or ()
    if len(columns) > 2 or (columns and pairs is not None and len(columns) != 1 + pairs):
        takes = {True: "twice", False: "once", None: "once, or twice for text pairs"}[pairs]
        raise ParameterError(f"for this model, give --text-column {takes}")
    data, suffix = path.read_bytes(), path.suffix.lower()
    with blaming(shown(str(path))):
        if data.startswith((b"PK\3\4", b"PAR1", b"\x1f\x8b")):
            raise FormatError("it is not text; save it as plain lines, CSV or JSON Lines")
        text = table.decode(data)
        if not text.strip():
            raise FormatError(_NO_TEXT)
        if suffix in _JSON_SUFFIXES or _is_json(text):
            found = _from_json(text, columns, pairs)
        else:
            found = _from_lines(text, suffix in _TABLE_SUFFIXES, columns, pairs)
        samples = []
        for place, cells in found:
            sample = tuple(_as_text(cell, place) for cell in cells)
            if all(sample):
                samples.append(sample)
            elif keep_empty:
                raise FormatError(f"{place} has no text; fill it in, or delete it")
        if not samples:
            raise FormatError(_NO_TEXT)
    return samples


def _as_text(cell: Any, place: str) -> str:
    if cell is None:
        return ""
    if not isinstance(cell, str):
        raise FormatError(f"{place} has {shown(cell)} where a text must be; check --text-column")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    text = cell.strip().encode(errors="replace").decode()
    # These depend on where a text was typed or copied from, and can't be seen.
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _is_json(text: str) -> bool:
    """Whether records are saved under another extension."""
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        return True
    if not re.match(r'\s*\[\s*["\[]', text):
        return False
    try:
        json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return False
    return text.rstrip().endswith("]")


def _from_json(text: str, requested: Sequence[str], pairs: bool | None) -> Iterator[_Found]:
    by_name, count = json_records.read_columns(text)
    if not by_name:
        raise FormatError(_NO_TEXT)
    names = list(by_name)
    columns: list[Mapping[int, Any]] = list(by_name.values())
    chosen = [text_columns.find_requested(names, each) for each in requested]
    chosen = chosen or text_columns.choose(names, lambda at: columns[at].values(), pairs)
    for record in range(count):
        yield _Found(f"record {record + 1}", [columns[at].get(record) for at in chosen])


def _from_lines(
    text: str, is_table: bool, requested: Sequence[str], pairs: bool | None
) -> Iterator[_Found]:
    header, rows = _split_header(text, is_table, requested)
    if not rows:
        raise FormatError(_NO_TEXT)
    width = len(header.cells) if header else table.most_common(row.width for row in rows)
    if header is None:
        width = min(width, max(len(row.cells) for row in rows))
    names = header.cells if header else [str(at + 1) for at in range(width)]

    def cells_of(at: int) -> Iterator[str]:
        return (row.cells[at] if at < len(row.cells) else "" for row in rows)

    chosen = [text_columns.find_requested(names, each) for each in requested]
    if not chosen:
        if header is None and width > 1:
            names, rows = _with_likely_header(names, rows)
        chosen = text_columns.choose(names, cells_of, pairs)
    if header is None and (is_table or width > 1):
        rows = _below_unknown_header(rows, chosen, width, is_stated=bool(requested))
    for row in rows:
        if header is None or row.cells != header.cells:  # concatenated files repeat it
            _check_row(row, width, chosen, is_last=row is rows[-1])
            cells = row.cells + [""] * (width - len(row.cells))
            yield _Found(f"line {row.line}", [cells[at] for at in chosen])


def _split_header(
    text: str, is_table: bool, requested: Sequence[str]
) -> tuple[Row | None, list[Row]]:
    """The row that names a text column, if there is one, and the rows below it."""
    is_header = partial(_is_header, {name_key(each) for each in requested})
    delimiter = table.find_delimiter(text, is_header)
    lines = [
        Row(number, [line.strip()], 1)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]
    is_delimited = delimiter == "\t" or _is_labelled(lines)
    if delimiter != NO_DELIMITER:
        top = (table.split_loosely(row.cells[0], delimiter) for row in lines[:MOST_TITLE_ROWS])
        is_delimited |= any(len(cells) > 1 and is_header(cells) for cells in top)
        # Under a lone `text`, the commas may be those of sentences.
        is_one_column = is_header(lines[0].cells) and _is_punctuation(delimiter, lines[1:])
        is_delimited |= is_table and not is_one_column
    if not is_delimited or delimiter == NO_DELIMITER:
        if not is_table:
            return _plain_lines(lines, is_header(lines[0].cells), bool(requested))
        delimiter = NO_DELIMITER
    rows = list(table.read_rows(text, delimiter))
    if delimiter == NO_DELIMITER:
        _refuse_stray_quotes(rows)
    width = table.most_common(len(row.cells) for row in rows[len(rows) // 2 :]) if rows else 1
    found = None
    for at, row in enumerate(rows[:MOST_TITLE_ROWS]):
        # A title or a row of group names may hold such a name too.
        starts_table = at == 0 or rows[at - 1].line < row.line - 1 or found == at - 1
        may_be_header = starts_table or (found is None and (width > 1 or at < 3))
        if may_be_header and len(row.cells) >= min(width, 2) and is_header(row.cells):
            found = at
    return (None, rows) if found is None else (rows[found], rows[found + 1 :])


def _plain_lines(
    lines: list[Row], may_have_header: bool, is_stated: bool
) -> tuple[Row | None, list[Row]]:
    """In a list of keywords, `review` is one of them."""
    if may_have_header and (is_stated or any(row.cells[0].count(" ") > 2 for row in lines)):
        return lines[0], lines[1:]
    return None, [row._replace(cells=[_FASTTEXT_LABELS.sub("", row.cells[0])]) for row in lines]


def _refuse_stray_quotes(rows: Sequence[Row]) -> None:
    """With one column, only its length tells a run of rows from a text of many lines."""
    spans = {row.line: row.cells[0].count("\n") + 1 for row in rows if "\n" in row.cells[0]}
    for line, count in spans.items():
        if count >= max(5, len(rows) / 4) and len(rows) >= 5 * len(spans):
            raise FormatError(
                f"a quote on line {line} runs over {count} lines. If each is a text, name the "
                "file .txt; if they are one, save the texts as JSON Lines"
            )


def _is_header(requested: set[str], cells: Sequence[str]) -> bool:
    if names := {key for key in requested if not is_position(key)}:
        return bool(names & set(map(name_key, cells)))
    is_terse = all(cell.count(" ") < 5 and not cell.endswith(("!", "?")) for cell in cells)
    is_terse &= not any(" " in cell and cell.endswith(".") for cell in cells)
    return is_terse and any(map(is_text_name, cells))


def _is_punctuation(delimiter: str, lines: Sequence[Row]) -> bool:
    """In a sentence a space follows it. A header has its first text on the next line."""
    separator = re.compile(f"{re.escape(delimiter)}(?! )")
    found = [separator.search(row.cells[0]) is not None for row in lines[:200]]
    return 2 * sum(found) < len(found) and lines[0].line == 2


def _is_labelled(lines: Sequence[Row]) -> bool:
    found = [_LABELLED.search(_ends(row.cells[0])) is not None for row in lines[:200]]
    return len(found) > 1 and sum(found) >= 0.9 * len(found)


def _ends(line: str) -> str:
    return line if len(line) < 200 else f"{line[:100]} {line[-100:]}"


def _with_likely_header(positions: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """A header that names no text column, so that the user is asked with its names."""
    at = next((at for at, row in enumerate(rows) if len(row.cells) == len(positions)), 0)
    cells = rows[at].cells
    is_header = all(_COLUMN_NAME.fullmatch(cell) and " " not in cell for cell in cells)
    return (
        (cells, rows[at + 1 :]) if is_header and len(cells) == len(positions) else (positions, rows)
    )


def _below_unknown_header(
    rows: list[Row], chosen: Sequence[int], width: int, is_stated: bool
) -> list[Row]:
    """Drop a header with names of its own: the only row whose texts are as short as names."""

    def is_short(row: Row) -> bool:
        return all(at < len(row.cells) and _COLUMN_NAME.fullmatch(row.cells[at]) for at in chosen)

    # Titles are narrower than the table, or an empty row sets them apart.
    short = [at for at, row in enumerate(rows) if is_short(row)]
    if short and short[-1] < min(MOST_TITLE_ROWS, len(rows) - 1):
        at = short[-1]
        is_apart = at == 0 or rows[at - 1].line < rows[at].line - 1
        is_spaced = rows[at].line < rows[at + 1].line - 1 and at > 0
        if (is_apart and not is_spaced) or all(len(row.cells) < width for row in rows[:at]):
            return rows[at + 1 :]
    is_lone_word = len(short) == 1 and short[0] < 3 and " " not in rows[short[0]].cells[chosen[0]]
    if (short[:1] == [0] or is_lone_word) and not is_stated:
        row = rows[short[0]]
        raise FormatError(
            f"line {row.line} is {shown(row.cells)}, which may be a header or a text; "
            "give --text-column with the column's name, or with its position if there is no header"
        )
    return rows


def _check_row(row: Row, width: int, chosen: Sequence[int], is_last: bool) -> None:
    if len(row.cells) > width or max(chosen) < row.width < width:
        raise FormatError(
            f"line {row.line} has {row.width} cells, and the table has {width} columns; "
            "put quotes around a text that holds the delimiter or a line break"
        )
    label = next(filter(None, row.cells))
    if is_last and width > 1 and row.cells[0] == label and table.TOTALS_LABEL.fullmatch(label):
        raise FormatError(f"line {row.line} is headed {shown(label)}, so is no sample; delete it")
