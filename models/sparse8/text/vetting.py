"""A tokenizer is a small program from a file, and nothing can stop it once it runs.

So it is refused beforehand if it could answer at random, multiply a text's size, or match a
regular expression for an exponential time.
"""

import base64
import re
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import orjson

from sparse8.errors import StateError, shown

_MAX_STEPS = 32
#: How many times longer a text may become, apart from Unicode normalization.
_MAX_GROWTH = 32
_STEP_GROWTH = {"ByteLevel": 4, "Metaspace": 2}
#: Of what stands in for a character or is added to a text: a replacement, a prefix, [UNK], [CLS].
_MAX_PIECE_CHARACTERS = 64
_MAX_TEMPLATE_TOKENS = 64
_MAX_WORD_CHARACTERS = 1024
_MAX_PATTERN_CHARACTERS = 1024
#: In one alternative of a regular expression: the unbounded repeats, and all ways to backtrack.
_MAX_REPEATS, _MAX_CHOICES = 2, 10
#: An escape or a class of characters: something that matches one character.
_ATOM = re.compile(r"\\[pPx]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
#: References to groups, comments and free spacing: what would hide a repeat from these checks.
_HIDING = re.compile(r"\\[1-9gk]|\(\?[a-z]*[x#~]")
_REPEATED_GROUP = re.compile(r"\)[*+{]")


def vet_tokenizer(definition: str) -> None:
    try:
        fields = orjson.loads(definition)
        _vet_model(fields["model"])
        _vet_steps([*_steps(fields.get("normalizer")), *_steps(fields.get("pre_tokenizer"))])
        _vet_templates(list(_steps(fields.get("post_processor"))))
    except StateError:
        raise
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        raise StateError("the tokenizer is not in the format of tokenizer.json") from None


def _refusal(cause: str) -> StateError:
    return StateError(f"the tokenizer is not supported: {cause}")


def _steps(step: Any) -> Iterator[Any]:
    """Through any depth of Sequence."""
    if step is None:
        return
    lists = [step[key] for key in ("normalizers", "pretokenizers", "processors") if key in step]
    if step.get("type") != "Sequence":
        yield step
    for inner in lists:
        for each in inner:
            yield from _steps(each)


def _vet_model(model: Any) -> None:
    if model.get("dropout") or model.get("alpha"):
        raise _refusal("it samples its tokens at random; save it with no dropout")
    pieces = "unk_token", "continuing_subword_prefix", "end_of_word_suffix"
    _vet_pieces(model.get(name) or "" for name in pieces)
    if model.get("max_input_chars_per_word", 0) > _MAX_WORD_CHARACTERS:
        raise _refusal(f"its max_input_chars_per_word is above {_MAX_WORD_CHARACTERS}")


def _vet_steps(steps: list[Any]) -> None:
    if len(steps) > _MAX_STEPS:
        raise _refusal(f"it has {len(steps)} steps before its model; the most is {_MAX_STEPS}")
    tables = [step["precompiled_charsmap"] for step in steps if "precompiled_charsmap" in step]
    if len(tables) > 1:
        raise _refusal("it has several Precompiled normalizers")
    for table in filter(None, tables):
        _vet_character_map(base64.b64decode(table))
    growth = 1.0
    for step in steps:
        pattern = step.get("pattern") or {}
        if "Regex" in pattern:
            _vet_pattern(pattern["Regex"])
        growth *= _STEP_GROWTH.get(step["type"], 1)
        if "content" in step:  # an empty match adds it between all characters
            matched = len(pattern.get("String", ""))
            added = len(step["content"])
            growth *= max(1, added / matched) if matched else 1 + added
        growth *= 1 + len(step.get("prepend", ""))
    if growth > _MAX_GROWTH:
        raise _refusal(f"its normalizers could make a text over {_MAX_GROWTH} times as long")


def _vet_character_map(table: bytes) -> None:
    """SentencePiece's: the size of a trie, the trie, and replacements that each end in a zero."""
    replacements = table[4 + int.from_bytes(table[:4], "little") :]
    _vet_pieces(replacements.split(b"\0"))


def _vet_pieces(pieces: Iterable[Sized]) -> None:
    if max(map(len, pieces), default=0) > _MAX_PIECE_CHARACTERS:
        raise _refusal(f"it puts pieces of over {_MAX_PIECE_CHARACTERS} characters into a text")


def _vet_pattern(pattern: str) -> None:
    """Backtracking takes long only where many parts of one alternative can each give way."""
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        raise _refusal(f"a regular expression has over {_MAX_PATTERN_CHARACTERS} characters")
    skeleton = _ATOM.sub("a", pattern).replace("(?", "(")
    is_slow = bool(_HIDING.search(pattern) or _REPEATED_GROUP.search(skeleton))
    # A group with alternatives is one more choice.
    groups = 1
    while groups:
        skeleton, groups = re.subn(
            r"\(([^()]*)\)", lambda it: it[1].replace("|", "") + "?" * ("|" in it[1]), skeleton
        )
    for alternative in skeleton.split("|"):
        repeats = len(re.findall(r"[*+]|\{\d*,(?:\d\d+)?\}", alternative))
        choices = len(re.findall(r"[*+?{]", alternative))
        is_slow = is_slow or repeats > _MAX_REPEATS or choices > _MAX_CHOICES
    if is_slow:
        raise _refusal(f"its regular expression {shown(pattern)} could take too long to match")


def _vet_templates(steps: list[Any]) -> None:
    templates = [step for step in steps if "special_tokens" in step]
    if len(steps) > _MAX_STEPS or len(templates) > 1:
        raise _refusal("it has too many post-processors")
    _vet_pieces(step[name][0] for step in steps for name in ("cls", "sep") if name in step)
    for template in templates:
        _vet_pieces(
            it for special in template["special_tokens"].values() for it in special["tokens"]
        )
        for pieces in (template["single"], template["pair"]):
            added = [piece["SpecialToken"]["id"] for piece in pieces if "SpecialToken" in piece]
            tokens = sum(len(template["special_tokens"][name]["ids"]) for name in added)
            if tokens > _MAX_TEMPLATE_TOKENS or len(pieces) - len(added) > 2:
                raise _refusal(
                    f"its template repeats a text, or adds over {_MAX_TEMPLATE_TOKENS} tokens"
                )
