"""Flags that are made from a table, so that the two cannot drift apart."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from typing import Any


def add_flags(command: Callable[..., None], annotations: Mapping[str, Any]) -> None:
    """Have Typer see these in place of the command's `**` parameter. One not given is None."""
    *own, _ = signature(command).parameters.values()
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__signature__ = Signature(own + added)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in own + added}
