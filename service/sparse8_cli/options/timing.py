"""The flags that say at which shapes, and on how many threads, a model is timed."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

from typer import BadParameter, Option

Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="[INPUT=]8x128",
        help="An input's shape; with no name, that of every input of this rank. May be repeated.",
    ),
]
Sizes = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=8", help="The size of a free dimension. May be repeated."),
]
Threads = Annotated[int, Option(min=1, help="How many threads a call may use.")]

_SIZE = r"\s*[0-9]{1,12}\s*"


def shapes_of(flags: Sequence[str] | None) -> dict[str, list[int]]:
    """By input. The shape that has no name is under the empty one."""
    given = _by_name("--shape", flags, rf"{_SIZE}([xX,]{_SIZE})*", "8x128 or input_ids=8x128")
    return {name: list(map(int, re.findall("[0-9]+", text))) for name, text in given.items()}


def sizes_of(flags: Sequence[str] | None) -> dict[str, int]:
    given = _by_name("--dim", flags, _SIZE, "batch=8")
    if "" in given:
        raise BadParameter("it must name a dimension, like batch=8", param_hint="--dim")
    return {name: int(text) for name, text in given.items()}


def _by_name(flag: str, given: Sequence[str] | None, pattern: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if not re.fullmatch(pattern, value):
            raise BadParameter(f"{text!r} must be like {example}", param_hint=flag)
        if found.setdefault(name, value) != value:
            subject = repr(name) if name else "every input"
            raise BadParameter(f"it is given twice for {subject}", param_hint=flag)
    return found


def described(shapes: Mapping[str, Sequence[int]], threads: int) -> str:
    inputs = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    return f"{inputs}, on {threads} thread{'s' * (threads > 1)}"
