"""Terminal output. Results go to stdout, and progress and warnings to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for scripts.")]


def printable(text: str) -> str:
    """Names come from files and servers: escape whatever a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    typer.echo(printable(text))


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    justify: Literal["left", "right"] = "left",
) -> None:
    """Nothing is cut short to fit. `justify` applies after the first column."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(header, justify=justify) for header in headers[1:]]
    table = Table(
        headers[0],
        *columns,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*map(printable, row))
    Console(width=10_000, markup=False, highlight=False, emoji=False).print(table)


def progress_bar(*columns: "ProgressColumn") -> "Progress":
    """A bar that clears itself, and stays out of pipes and logs."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True)
    return Progress(
        "{task.description}",
        BarColumn(),
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


def duration(seconds: float) -> str:
    return f"{1000 * seconds:,.{3 if seconds < 1e-3 else 2}f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
