"""The flags that settle what a CSV leaves open, for each command that reads data."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

if TYPE_CHECKING:
    from sparse8.formats import CsvOptions

Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a CSV's first row of numbers names its columns."),
]
Decimal = Annotated[
    Literal["point", "comma"] | None,
    Option(help="A CSV's decimal mark, where its numbers don't tell."),
]
SkipColumns = Annotated[
    list[str] | None,
    Option(
        "--skip-column",
        metavar="NAME",
        help="A CSV column that is no input, by name or position from 1. May be repeated.",
    ),
]


def csv_options(header: bool | None, decimal: str | None, skip: list[str] | None) -> "CsvOptions":
    from sparse8.formats import CsvOptions

    return CsvOptions(header, decimal, tuple(skip or ()))
