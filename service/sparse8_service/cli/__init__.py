"""The `sparse8` command. Commands import what is heavy when they run, so help stays quick."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sparse8 {version('sparse8')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Exact, fast inference for sparse int8 linear layers on CPUs."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. A failure that the user can mend is one line and exit status 1."""
    try:
        app(arguments, prog_name="sparse8")
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        from sparse8.errors import Sparse8Error
        from sparse8_client.errors import ClientError

        if not isinstance(error, Sparse8Error | ClientError):
            raise
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    print(f"error: {line}", file=sys.stderr)
    sys.exit(1)
