"""A tokenizer is a small program from a file, and nothing can stop it once it runs.

So it is refused beforehand if it could answer at random, multiply a text's size, or match a
regular expression for an exponential time.
"""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from sparse8.errors import StateError, shown

_MAX_STEPS, _MAX_GROWTH, _MAX_TEMPLATE_TOKENS, _MAX_WORD_CHARACTERS = 32, 4096, 64, 1024
_MAX_PATTERN_CHARACTERS, _MAX_REPEATS, _MAX_CHOICES = 1024, 2, 10
#: The most characters that these steps make of one. Doing one twice adds nothing more.
_UNICODE_GROWTH = {"NFKC": 18, "NFKD": 18, "NFC": 4, "NFD": 4, "BertNormalizer": 4}
#: The same, for steps that add more each time.
_STEP_GROWTH = {"ByteLevel": 4, "Precompiled": 18, "Metaspace": 2}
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
    except (orjson.JSONDecodeError, AttributeError, KeyError, TypeError, RecursionError):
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
    if model.get("max_input_chars_per_word", 0) > _MAX_WORD_CHARACTERS:
        raise _refusal(f"its max_input_chars_per_word is above {_MAX_WORD_CHARACTERS}")


def _vet_steps(steps: list[Any]) -> None:
    if len(steps) > _MAX_STEPS:
        raise _refusal(f"it has {len(steps)} steps before its model; the most is {_MAX_STEPS}")
    growth: float = max((_UNICODE_GROWTH.get(step["type"], 1) for step in steps), default=1)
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
    for template in templates:
        for pieces in (template["single"], template["pair"]):
            added = [piece["SpecialToken"]["id"] for piece in pieces if "SpecialToken" in piece]
            tokens = sum(len(template["special_tokens"][name]["ids"]) for name in added)
            if tokens > _MAX_TEMPLATE_TOKENS or len(pieces) - len(added) > 2:
                raise _refusal(
                    f"its template repeats a text, or adds over {_MAX_TEMPLATE_TOKENS} tokens"
                )
