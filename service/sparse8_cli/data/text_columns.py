"""Which of a file's columns hold the texts: those that are named so, or the only one."""

import re
from collections.abc import Callable, Iterable, Sequence

from sparse8.errors import FormatError, ParameterError, shown
from sparse8_cli.data.table import listed, name_key

_TEXT = (
    r"(text|sentence|review|content|body|document|passage|tweet|comment|message)s?"
    r"|(?!label|query|question)\w+_text"
)
_NOT_TEXT = re.compile(r"(\w*_)?(id|label)s?")
_MOST_LABELS = 10
_FIRST = re.compile(r"query|question|premise|(sentence|text|question)_?[1a]")
_SECOND = re.compile(rf"{_TEXT}|answer|context|hypothesis|text_pair|(sentence|text|question)_?[2b]")
_SINGLE = re.compile(rf"{_TEXT}|query|question")
_TWO_WORDS = re.compile(r"[^\W\d]\S*\s+\S|\s[^\W\d]|(?![\x00-\u024f])[^\W\d]")


def is_text_name(name: str) -> bool:
    return any(pattern.fullmatch(_last_part(name)) for pattern in (_FIRST, _SECOND))


def is_position(column: str) -> bool:
    return re.fullmatch(r"[1-9][0-9]{0,8}", column) is not None


def _last_part(name: str) -> str:
    return name_key(name.rpartition(".")[2])


def find_requested(names: Sequence[str], column: str) -> int:
    """The column that `--text-column` gives by name, by the end of its path, or by position."""
    key = name_key(column)
    found = (
        [at for at, name in enumerate(names) if name == column]
        or [at for at, name in enumerate(names) if name_key(name) == key]
        or [at for at, name in enumerate(names) if name.endswith(f".{column}")]
    )
    if not found and is_position(column) and int(column) <= len(names):
        return int(column) - 1
    if len(found) != 1:
        problem = "fits several columns" if found else "is not a column"
        raise ParameterError(
            f"--text-column is {shown(column)}, which {problem}; the columns are {listed(names)}"
        )
    return found[0]


def choose(
    names: Sequence[str], cells_of: Callable[[int], Iterable[object]], pairs: bool | None
) -> list[int]:
    """The one column or the two. A file with no header has the names `1`, `2` and so on."""

    def has_sentences(at: int) -> bool:
        """Ids and labels are single words. So are sentences in some scripts."""
        return any(isinstance(cell, str) and _TWO_WORDS.search(cell[:200]) for cell in cells_of(at))

    def has_letters(at: int) -> bool:
        return any(isinstance(cell, str) and any(map(str.isalpha, cell)) for cell in cells_of(at))

    def named(pattern: re.Pattern[str]) -> list[int]:
        found = [at for at, name in enumerate(names) if pattern.fullmatch(_last_part(name))]
        # A column named `document` or `review` may hold an id or a rating.
        return [at for at in found if has_sentences(at) or is_plain_text(at)]

    def is_plain_text(at: int) -> bool:
        return _last_part(names[at]) in ("text", "texts", "query") and has_letters(at)

    def has_few_values(at: int) -> bool:
        cells = list(cells_of(at))
        return len(set(map(str, cells))) <= min(_MOST_LABELS, len(cells) // 2)

    if pairs is not False:
        first, second = named(_FIRST), named(_SECOND)
        if not first and [_last_part(names[at]) for at in second] == ["text", "text_pair"]:
            return second
        if len(first) == len(second) == 1:
            return first + second
        is_unnamed_pair = list(names) == ["1", "2"] and has_sentences(0) and has_sentences(1)
        # A reranker's queries repeat. For another model, what repeats may be a label.
        if is_unnamed_pair and (pairs or not (has_few_values(0) or has_few_values(1))):
            return [0, 1]
    if pairs:
        raise FormatError(
            f"the model takes text pairs, and the columns are {listed(names)}; separate the two "
            "texts of each line with a tab, or give --text-column twice"
        )
    if len(names) == 1 and has_letters(0) and not _NOT_TEXT.fullmatch(_last_part(names[0])):
        return [0]
    if len(single := named(_SINGLE)) == 1:
        return single
    examples = (f"{shown(name)}{_example(cells_of(at))}" for at, name in enumerate(names[:8]))
    raise FormatError(
        f"say which column has the texts with --text-column; the columns are {', '.join(examples)}"
        + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        + (". If each line is one text, name the file .txt" if names[0] == "1" else "")
    )


def _example(cells: Iterable[object]) -> str:
    cell = next(iter(cells), None)
    return f" ({shown(cell[:30])})" if isinstance(cell, str) else ""
