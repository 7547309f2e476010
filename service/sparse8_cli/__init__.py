"""The `sparse8` command. Commands import what is heavy when they run, so help stays quick."""

import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from sparse8_cli import compress, files, remote
from sparse8_cli.terminal import printable


def _new_app() -> typer.Typer:
    # Plain help starts in half the time of Rich's, and never cuts a long flag short.
    return typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _serve(context: typer.Context) -> object:
    """Serve models over HTTP."""
    # Its flags are made from the settings, whose import would slow every other command.
    from sparse8_cli.serve import serve

    alone = _new_app()
    alone.command()(serve)
    return alone(context.args, prog_name=context.command_path, standalone_mode=False)


app = _new_app()
app.command(
    "serve",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(_serve)
app.command()(compress.compress)
app.command()(files.inspect)
app.command()(files.convert)
app.command()(remote.upload)
app.command()(remote.infer)
app.command("list")(remote.list_models)
app.command()(remote.download)
app.command()(remote.delete)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"sparse8 {version('sparse8')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Exact, fast inference for sparse int8 linear layers on CPUs."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command. A failure is one line, with status 2 for bad usage and otherwise 1."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        sys.exit(app(arguments or ["--help"], prog_name="sparse8", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        from sparse8.errors import Sparse8Error
        from sparse8_client.errors import ClientError

        if not isinstance(error, Sparse8Error | ClientError):
            raise
        _fail(str(error))


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
