"""Cuts long texts as the tokenizers library does, without tokenizing what is cut off."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import tokenizers

from sparse8.spec.text import Side

_CHARACTERS_A_TOKEN, _GROWTH = 8, 4
#: Tokens this near a window's edge may be pieces of a word or a special token that it splits.
_EDGE_TOKENS = 16
#: Once there are enough tokens, no more than this is read to finish a word or to count a text's.
_AMPLE_CHARACTERS = 2**16
#: No more of a text is read, however few tokens it gives.
MAX_CHARACTERS = 2**20


class Cut(NamedTuple):
    max_tokens: int
    #: The end that is cut off.
    side: Side


class Window:
    """The part of a text that holds all of the tokens that can be kept."""

    def __init__(self, whole: str, cut: Cut, backend: tokenizers.Tokenizer) -> None:
        self._whole, self._side, self._backend = whole, cut.side, backend
        max_tokens = cut.max_tokens
        size = min(_CHARACTERS_A_TOKEN * (max_tokens + _EDGE_TOKENS), MAX_CHARACTERS)
        while size < min(len(whole), MAX_CHARACTERS) and not self._is_enough(size, max_tokens):
            size = min(size * _GROWTH, MAX_CHARACTERS)
        self.text = self._part(size)
        self.is_whole = size >= len(whole)

    def _part(self, size: int) -> str:
        return self._whole[:size] if self._side == "right" else self._whole[-size:]

    def _words(self, size: int) -> list[int | None]:
        """Each token's word, from the end that is kept."""
        (encoding,) = self._backend.encode_batch([self._part(size)], add_special_tokens=False)
        return list(encoding.word_ids if self._side == "right" else reversed(encoding.word_ids))

    def _is_enough(self, size: int, max_tokens: int) -> bool:
        words = self._words(size)
        return len(words) > max_tokens + _EDGE_TOKENS and (
            words[max_tokens] != words[-_EDGE_TOKENS] or size >= _AMPLE_CHARACTERS
        )

    @cached_property
    def whole_tokens(self) -> float:
        """The tokens of the whole text. Those of a very long one are estimated from its start."""
        size = max(len(self.text), _AMPLE_CHARACTERS)
        return len(self._words(size)) * max(1, len(self._whole) / size)

    def in_whole(self, span: tuple[int, int]) -> tuple[int, int]:
        start = 0 if self._side == "right" else len(self._whole) - len(self.text)
        return span[0] + start, span[1] + start


def kept_positions(owners: Sequence[int | None], windows: Sequence[Window], cut: Cut) -> list[int]:
    """`owners` has each token's text, 0 or 1, or None for a special token that was added.

    Of a pair, the shorter text keeps up to half of the room, and the longer one has the rest.
    """
    kept, first, second = (
        [at for at, owner in enumerate(owners) if owner == wanted] for wanted in (None, 0, 1)
    )
    room = max(0, cut.max_tokens - len(kept))
    shorter = min(len(first), len(second))
    is_first_longer = len(first) > len(second)
    if shorter > room // 2 and room % 2 and not all(window.is_whole for window in windows):
        is_first_longer = windows[0].whole_tokens > windows[1].whole_tokens  # for the odd token
    share = min(shorter, room // 2)
    counts = (room - share, share) if is_first_longer else (share, room - share)
    for text, count in zip((first, second), counts, strict=True):
        kept += text[:count] if cut.side == "right" else text[max(0, len(text) - count) :]
    return sorted(kept)
