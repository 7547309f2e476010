"""The `sparse8` command. Commands import what is heavy when they run, so help stays quick."""

import io
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from sparse8_cli.commands import bench, compare, compress, convert, inspect, manage
from sparse8_cli.terminal import printable, warn

Command = Callable[..., object]


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        # Plain help starts in half the time of Rich's, and never cuts a long flag short.
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def _reporting(command: Command) -> Command:
    """Print the command's warnings as they arise, and name its flags in those and in errors."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        from sparse8.advice import handling_warnings
        from sparse8.errors import Sparse8Error
        from sparse8_cli.terminal.flag_names import explain

        warn_once = cache(warn)
        try:
            with handling_warnings(lambda warning: warn_once(explain(warning, arguments))):
                command(**arguments)
        except Exception as error:
            from sparse8_client import ClientError

            if not isinstance(error, Sparse8Error | ClientError):
                raise
            _fail(explain(error, arguments))

    return run


def _add_deferred(name: str, summary: str) -> None:
    """Add the command `name` of the module `name`, whose import would slow every other command."""

    def load_and_run(context: typer.Context) -> object:
        command = getattr(import_module(f"{__name__}.commands.{name}"), name)
        alone = _new_app()
        alone.command()(_reporting(command))
        return alone(context.args, prog_name=context.command_path, standalone_mode=False)

    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(name, help=summary, add_help_option=False, context_settings=settings)(load_and_run)


app = _new_app()
app.command()(_reporting(compress.compress))
app.command()(_reporting(compare.compare))
app.command()(_reporting(inspect.inspect))
app.command()(_reporting(convert.convert))
app.command()(_reporting(bench.bench))
_add_deferred("infer", "Run a local or served model on a data file.")
_add_deferred("serve", "Serve models over HTTP and gRPC.")
_add_deferred("upload", "Store a model on the server, as its next version.")
app.command()(_reporting(manage.promote))
app.command("list")(_reporting(manage.list_models))
app.command()(_reporting(manage.download))
app.command()(_reporting(manage.delete))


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
    """Compress models to sparse int8, and run or serve them on CPUs."""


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


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
