"""A tagger's scores to spans of whole words, as transformers' aggregation strategy "first"."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

from sparse8.spec.values import Array
from sparse8.text.tokenizer import Tokens

_OUTSIDE = "O"
#: The prefixes of the schemes IOB, BIOES and BILOU.
_PREFIXES = "B-", "I-", "E-", "S-", "L-", "U-"
_OPENING, _CLOSING = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")


class Entity(TypedDict):
    label: str
    score: float
    #: In characters, as Python counts them.
    start: int
    end: int
    text: str


class _Word(NamedTuple):
    tag: str
    score: float
    start: int
    end: int

    @property
    def label(self) -> str:
        return self.tag[2:] if self.tag.startswith(_PREFIXES) else self.tag

    def continues(self, previous: "_Word") -> bool:
        is_apart = self.tag.startswith(_OPENING) or previous.tag.startswith(_CLOSING)
        return self.label == previous.label and not is_apart


def find_entities(
    text: str, prompt: str, tokens: Tokens, scores: Array, labels: Sequence[str]
) -> list[Entity]:
    groups: list[list[_Word]] = []
    for word in _words(tokens, len(prompt), scores, labels):
        if groups and word.continues(groups[-1][-1]):
            groups[-1].append(word)
        else:
            groups.append([word])
    entities = []
    for words in groups:
        # Some tokenizers count the space before a word as its own.
        end = words[-1].end
        covered = text[words[0].start : end].lstrip()
        if covered and words[0].label != _OUTSIDE:
            score = fmean(word.score for word in words)
            start = end - len(covered)
            entities.append(
                Entity(label=words[0].label, score=score, start=start, end=end, text=covered)
            )
    return entities


def _words(tokens: Tokens, skipped: int, scores: Array, labels: Sequence[str]) -> Iterator[_Word]:
    """Each has its first token's tag. The first `skipped` characters are the prompt's."""
    best, best_scores = scores.argmax(1).tolist(), scores.max(1).tolist()
    word, number = None, None
    for at, span in enumerate(tokens.spans):
        if span is None or span[1] <= skipped:
            continue
        start, end = max(0, span[0] - skipped), span[1] - skipped
        if word and tokens.words[at] == number:
            word = word._replace(end=end)
            continue
        if word:
            yield word
        word, number = _Word(labels[best[at]], best_scores[at], start, end), tokens.words[at]
    if word:
        yield word
