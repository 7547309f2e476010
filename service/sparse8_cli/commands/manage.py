"""The commands that manage the models on a server: promote, list, download and delete."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sparse8_cli.options.server import ApiKey, Force, Name, Url, Version, connect
from sparse8_cli.terminal import AsJson, print_json, print_table, say, size


def promote(
    source: Annotated[
        str,
        Argument(metavar="SOURCE[:VERSION]", help="What to copy. By default, its latest version."),
    ],
    name: Annotated[str, Argument(help="The model that gets the copy. It may be SOURCE itself.")],
    force: Force = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Roll out or roll back: copy a stored version to be a model's latest."""
    model, colon, version = source.partition(":")
    if colon and not (version.isascii() and version.isdigit() and version.strip("0")):
        raise typer.BadParameter(f"{source!r:.140} must be a name, or a name and a number: ffn:3")
    with connect(url, api_key) as client:
        answer = client.promote(model, name, version=version.lstrip("0") or None, force=force)
    if as_json:
        print_json(answer)
    else:
        say(f"{name} is at version {answer['version']}, which equals {source}")


def list_models(url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List the server's models and their versions."""
    with connect(url, api_key) as client:
        models = client.models()
    if as_json:
        print_json({"models": models})
    elif models:
        columns = "name", "version", "state", "size", "date", "in memory", "default"
        print_table(columns, map(_cells, models))
    else:
        say("The server has no models. Add one with `sparse8 upload NAME FILE`.")


def _cells(model: dict[str, Any]) -> list[str]:
    cells = [model["name"], model["version"], model["state"]]
    date = datetime.fromisoformat(model["created"]).astimezone().strftime("%Y-%m-%d %H:%M %Z")
    flags = ("yes" if model[flag] else "no" for flag in ("loaded", "default"))
    return [*cells, size(model["bytes"]), date, *flags]


def download(
    name: Name,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="Its extension names the format. By default, NAME.safetensors."
        ),
    ] = None,
    version: Version = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Save a served model to a file."""
    from sparse8 import formats
    from sparse8.formats import write_atomically
    from sparse8_cli.data import check_output

    if output is None:
        output = Path(f"{name}.safetensors")
        if output.exists():
            raise typer.TyperException(f"{output} exists; to replace it, name it with --output")
    check_output(output)
    with connect(url, api_key) as client:
        data = client.download(name, version=version, format=formats.format_of(output))
    write_atomically(output, data)
    if as_json:
        print_json({"name": name, "file": str(output), "bytes": len(data)})
    else:
        say(f"Wrote {output} ({size(len(data))})")


def delete(
    name: Name,
    version: Annotated[int | None, Option(help="Delete only this version.")] = None,
    yes: Annotated[
        bool, Option("--yes", "-y", help="Don't ask before deleting several versions.")
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Delete every version of a model, or one."""
    if version is None and not yes and sys.stdin.isatty() and sys.stderr.isatty():
        # A question can't be asked under the connection's progress bar.
        with connect(url, api_key) as client:
            models = client.models()
        _confirm_deletion(name, models)
    with connect(url, api_key) as client:
        client.delete(name, version=version)
    if as_json:
        print_json({"name": name, "version": version and str(version), "deleted": True})
    else:
        say(f"Deleted {f'version {version}' if version else 'every version'} of {name}")


def _confirm_deletion(name: str, models: list[dict[str, Any]]) -> None:
    versions = [model["version"] for model in models if model["name"] == name]
    if len(versions) < 2:
        return
    question = f"Delete all {len(versions)} versions of {name}?"
    try:
        is_confirmed = typer.confirm(question, err=True)
    except typer.Abort:
        raise typer.Exit(130) from None
    if not is_confirmed:
        raise typer.TyperException("nothing was deleted; to delete one version, give --version")
