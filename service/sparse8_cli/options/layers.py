"""The flag that picks layers from a model's file."""

from typing import Annotated

from typer import Option

Layers = Annotated[
    list[str] | None,
    Option(
        "--layer",
        metavar="NAME",
        help="Use only this layer; NAME:relu adds an activation. Repeat it to chain several.",
    ),
]
