"""The `sparse8` command. Commands import what is heavy when they run, so help stays quick."""

import io
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from sparse8_cli import bench, compress, files, remote
from sparse8_cli.terminal import printable, warn
from sparse8_cli.wording import explain

Command = Callable[..., object]


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        # Plain help starts in half the time of Rich's, and never cuts a long flag short.
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def _advised(command: Command) -> Command:
    """Have the library name flags in its messages, and print its warnings after the result."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        from sparse8.formats import advising

        with advising("command") as warnings:
            command(**arguments)
        for warning in warnings:
            warn(warning)

    return run


def _add_deferred(name: str, summary: str, advised: bool = True) -> None:
    """Add the command `name` of the module `name`, whose import would slow every other command."""

    def load_and_run(context: typer.Context) -> object:
        command = getattr(import_module(f"{__name__}.{name}"), name)
        alone = _new_app()
        alone.command()(_advised(command) if advised else command)
        return alone(context.args, prog_name=context.command_path, standalone_mode=False)

    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(name, help=summary, add_help_option=False, context_settings=settings)(load_and_run)


app = _new_app()
app.command()(_advised(compress.compress))
app.command()(_advised(files.inspect))
app.command()(_advised(files.convert))
app.command()(_advised(bench.bench))
_add_deferred("infer", "Run a model's file, or a served model, on a data file.")
# A server's messages are for its clients.
_add_deferred("serve", "Serve models over HTTP.", advised=False)
_add_deferred("upload", "Store a file on the server as the next version of a model.")
app.command()(remote.promote)
app.command("list")(remote.list_models)
app.command()(remote.download)
app.command()(remote.delete)


def _print_version(wanted: bool) -> None:
    if wanted:
        from sparse8 import __version__

        print(f"sparse8 {__version__}")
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe takes only the local code page, and a name may have any letter.
        sys.stdout.reconfigure(errors="backslashreplace")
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
        _fail(explain(error))


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
