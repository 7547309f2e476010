"""Texts to token ids, as transformers and sentence-transformers make them."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import tokenizers

from sparse8.errors import Sparse8Error, StateError, TensorError, shown
from sparse8.spec.text import Side, TextSettings
from sparse8.text.truncation import Cut, Window, kept_positions
from sparse8.text.vetting import vet_tokenizer

#: One text, or a pair of them.
Sample = str | Sequence[str]
_CHARACTERS_AT_ONCE = 2**16


@dataclass(frozen=True, slots=True)
class Tokens:
    """One sample, tokenized."""

    ids: Sequence[int]
    type_ids: Sequence[int]
    #: The leading tokens that belong to the prompt.
    prompt_length: int
    is_truncated: bool
    #: Only if asked for: each token's characters in the prompt and text, or None if it was added.
    spans: list[tuple[int, int] | None]
    #: Only if asked for: each token's word.
    words: list[int | None]


class SampleTokenizer(Protocol):
    """What compressing needs of a tokenizer."""

    settings: TextSettings
    vocabulary_size: int
    special_ids: frozenset[int]

    def encode(self, samples: Sequence[Sample], prompt: str = "") -> list[Tokens]: ...


class TextTokenizer:
    """Threads may share one: it truncates by itself, and so never changes the library's state."""

    def __init__(self, settings: TextSettings) -> None:
        self.settings = settings
        assert settings.tokenizer is not None
        vet_tokenizer(settings.tokenizer)
        with _failing_as(StateError, "the tokenizer cannot be read"):
            self._backend = tokenizers.Tokenizer.from_str(settings.tokenizer)
            self._backend.no_padding()
            self._backend.no_truncation()
            self._backend.encode_special_tokens = settings.split_special_tokens
            self.vocabulary_size: int = self._backend.get_vocab_size()
            added = self._backend.get_added_tokens_decoder()
            self.special_ids = frozenset(id for id, token in added.items() if token.special)
            self._prompt_lengths = {it: self._length_of(it) for it in settings.prompts.values()}
            fewest = len(self._backend.encode("", "" if settings.takes_pairs else None)) + 1
        if settings.max_tokens < fewest:
            raise StateError(
                f"max_tokens is {settings.max_tokens}; it must be at least {fewest}, "
                "to leave room for text beside the special tokens"
            )

    def _length_of(self, prompt: str) -> int:
        """With the special tokens before it, but not the one after it."""
        ids = self._backend.encode(prompt).ids if prompt else []
        return len(ids) - (bool(ids) and ids[-1] in self.special_ids)

    def token(self, id: int) -> str:
        return str(self._backend.id_to_token(id))

    def encode(
        self,
        samples: Sequence[Sample],
        prompt: str = "",
        *,
        truncate: bool = True,
        side: Side | None = None,
        max_tokens: int | None = None,
        add_special_tokens: bool = True,
        with_spans: bool = False,
    ) -> list[Tokens]:
        """`prompt` is one of the model's own, and goes before the first text of each sample."""
        cut = Cut(max_tokens or self.settings.max_tokens, side or self.settings.truncation_side)
        found: list[Tokens] = []
        with _failing_as(TensorError, "the model's tokenizer fails on these texts"):
            for group in self._grouped_windows(samples, prompt, cut):
                inputs = [it[0].text if len(it) == 1 else (it[0].text, it[1].text) for it in group]
                encodings = self._encode(inputs, add_special_tokens, with_spans)
                for encoding, windows in zip(encodings, group, strict=True):
                    tokens = self._truncated(encoding, windows, cut, prompt, with_spans)
                    if tokens.is_truncated and not truncate:
                        raise TensorError(
                            f"text {len(found)} has more than the model's "
                            f"{cut.max_tokens} tokens, and truncate is false; "
                            "shorten it, or allow truncation"
                        )
                    found.append(tokens)
        return found

    def _grouped_windows(
        self, samples: Sequence[Sample], prompt: str, cut: Cut
    ) -> Iterator[list[list[Window]]]:
        """In groups that take little memory to tokenize."""
        group: list[list[Window]] = []
        characters, first, first_window = 0, None, None
        for index, sample in enumerate(samples):
            texts = _texts_of(sample, index)
            if first_window is None or texts[0] is not first:  # a query comes with each document
                first, first_window = texts[0], self._window(prompt + texts[0], index, cut)
            group.append([first_window, *(self._window(it, index, cut) for it in texts[1:])])
            characters += sum(len(window.text) + 1 for window in group[-1])
            if characters > _CHARACTERS_AT_ONCE:
                yield group
                group, characters = [], 0
        if group:
            yield group

    def _window(self, text: str, index: int, cut: Cut) -> Window:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise TensorError(
                f"text {index} is not valid Unicode: it holds half of a surrogate pair"
            ) from None
        return Window(text, cut, self._backend)

    def _encode(
        self, inputs: list[str | tuple[str, str]], add_special_tokens: bool, with_spans: bool
    ) -> list[tokenizers.Encoding]:
        """Both let go of the interpreter's lock. The faster one keeps no offsets."""
        encode = self._backend.encode_batch if with_spans else self._backend.encode_batch_fast
        return list(encode(inputs, add_special_tokens=add_special_tokens))

    def _truncated(
        self,
        encoding: tokenizers.Encoding,
        windows: Sequence[Window],
        cut: Cut,
        prompt: str,
        with_spans: bool,
    ) -> Tokens:
        ids, type_ids = encoding.ids, encoding.type_ids
        is_long = len(ids) > cut.max_tokens
        kept: Sequence[int] = range(len(ids))
        if is_long:
            kept = kept_positions(encoding.sequence_ids, windows, cut)
            ids, type_ids = [ids[at] for at in kept], [type_ids[at] for at in kept]
        spans: list[tuple[int, int] | None] = []
        words: list[int | None] = []
        if with_spans:
            offsets, texts, word_ids = encoding.offsets, encoding.sequence_ids, encoding.word_ids
            for at in kept:
                text = texts[at]
                spans.append(None if text is None else windows[text].in_whole(offsets[at]))
                words.append(word_ids[at])
        is_truncated = is_long or not all(window.is_whole for window in windows)
        prompt_length = self._prompt_lengths[prompt] if prompt else 0
        return Tokens(
            array("I", ids), array("I", type_ids), prompt_length, is_truncated, spans, words
        )


def _texts_of(sample: Sample, index: int) -> Sequence[str]:
    if isinstance(sample, str):
        return (sample,)
    is_listed = isinstance(sample, list | tuple) and 1 <= len(sample) <= 2
    if not (is_listed and all(isinstance(text, str) for text in sample)):
        raise TensorError(
            f"text {index} is of type {type(sample).__name__}; it must be a string, "
            "or for a pair two strings"
        )
    return sample


@contextmanager
def _failing_as(kind: type[Sparse8Error], what: str) -> Iterator[None]:
    try:
        yield
    except Sparse8Error:
        raise
    except BaseException as error:
        # The library raises plain Exception, and its panics are not even that.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        # A failure on a text may quote that text, and messages are logged.
        raise kind(f"{what}: {shown(str(error))}" if kind is StateError else what) from None
