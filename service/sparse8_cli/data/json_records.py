"""A JSON or JSON Lines file as columns, named by their dotted paths."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sparse8.errors import FormatError

Columns = dict[str, dict[int, Any]]
"""Each column's values, by the position of their record."""

_VALUE_START = re.compile(r"\S")


def read_columns(text: str) -> tuple[Columns, int]:
    """The columns, and the number of records."""
    columns: Columns = defaultdict(dict)
    count = 0
    try:
        for position, record in _records(list(_documents(text))):
            count = max(count, position + 1)
            for path, value in _leaves(record, ""):
                columns[path][position] = value
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({error})") from None
    return dict(columns), count


def _documents(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while start := _VALUE_START.search(text, position):
        document, position = decoder.raw_decode(text, start.start())
        yield document


def _records(documents: list[Any]) -> Iterator[tuple[int, Any]]:
    """Each record, or part of one, with its position."""
    if len(documents) != 1:
        yield from enumerate(documents)
        return
    (document,) = documents
    match document:
        case {"columns": list(names), "data": list(rows)} if all(type(x) is list for x in rows):
            yield from enumerate(dict(zip(names, row, strict=False)) for row in rows)
        case dict() if not _is_numbered(document):
            # As pandas and datasets write a table: each value is a whole column.
            for name, column in document.items():
                yield from enumerate({name: value} for value in _items(column))
        case _:
            yield from enumerate(_items(document))


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and all(key.isdecimal() for key in value)


def _items(value: Any) -> list[Any]:
    if _is_numbered(value):
        return list(value.values())
    return value if isinstance(value, list) else [value]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    # A list of numbers, such as an embedding, stays whole.
    if isinstance(value, list) and any(isinstance(item, str | dict) for item in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else str(key))
    else:
        yield path or "1", value
