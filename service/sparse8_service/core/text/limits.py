"""What one request may hold. These checks come before any tokenizing."""

from collections.abc import Sequence
from typing import Any

from sparse8.advice import option
from sparse8.errors import LimitError
from sparse8.text import MAX_CHARACTERS
from sparse8_service.process.settings import Settings

#: A query is tokenized with each document, so its length times their number has a limit.
MAX_QUERY_CHARACTERS = 2**26


def check_count(count: int, settings: Settings) -> None:
    if count > settings.max_texts:
        raise LimitError(
            f"the request has {count} texts; {option('max_texts')} allows at most "
            f"{settings.max_texts}, so send fewer at a time"
        )


def characters_in(samples: Sequence[Any], settings: Settings) -> int:
    """Those that may be tokenized. What is no text is left for the model to refuse."""
    check_count(len(samples), settings)
    total = 0
    for index, sample in enumerate(samples):
        for text in sample[:2] if isinstance(sample, list | tuple) else (sample,):
            if isinstance(text, str):
                check_bytes(text, f"text {index}", settings)
                total += min(len(text), MAX_CHARACTERS)
    return total


def check_bytes(text: str, subject: str, settings: Settings) -> None:
    limit = settings.max_text_bytes
    if 4 * len(text) > limit and (size := len(text.encode(errors="replace"))) > limit:
        raise LimitError(
            f"{subject} has {size} bytes; {option('max_text_bytes')} allows at most {limit:d}"
        )


def query_characters(query: str, documents: int, settings: Settings) -> int:
    check_bytes(query, "the query", settings)
    total = min(len(query), MAX_CHARACTERS) * documents
    if total > MAX_QUERY_CHARACTERS:
        raise LimitError(
            f"the query's {len(query)} characters times {documents} documents are more than "
            f"{MAX_QUERY_CHARACTERS}; shorten the query, or send fewer documents at a time"
        )
    return total
