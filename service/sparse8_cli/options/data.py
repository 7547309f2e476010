"""The flags that say how to read a data file, where the file leaves that open."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a CSV's first row of numbers is its header."),
]
Decimal = Annotated[
    Literal["point", "comma"] | None,
    Option(help="A CSV's decimal separator, for numbers such as 1,234."),
]
SkipColumns = Annotated[
    list[str] | None,
    Option(
        "--skip-column",
        metavar="NAME",
        help="Leave out this CSV column, given by name or by position from 1. May be repeated.",
    ),
]
Index = Annotated[
    bool | None,
    Option("--index/--no-index", help="Whether a CSV's first column is a row index, not an input."),
]
ArrayName = Annotated[
    str | None,
    Option("--array", metavar="NAME", help="The array to read from a .npz that has several."),
]
TextColumns = Annotated[
    list[str] | None,
    Option(
        "--text-column",
        metavar="NAME",
        help="The column or JSON field with the texts: a name, a path such as data.text, or a "
        "position from 1. Give it twice for text pairs.",
    ),
]


@dataclass(frozen=True)
class DataOptions:
    """The values of the flags for numeric data. None means that the file must tell."""

    header: bool | None = None
    decimal: str | None = None
    skip_columns: Sequence[str] | None = None
    index: bool | None = None
    array: str | None = None
