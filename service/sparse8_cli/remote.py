"""The commands that manage the models on a server: promote, list, download and delete."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sparse8_cli.connection import ApiKey, Url, Version, connect
from sparse8_cli.terminal import AsJson, print_json, print_table, say, size, warn

Name = Annotated[str, Argument(help="The model's name on the server.")]


def promote(
    source: Annotated[
        str,
        Argument(metavar="SOURCE[:VERSION]", help="What to copy. By default, its latest version."),
    ],
    name: Annotated[str, Argument(help="The model that gets the copy. It may be SOURCE itself.")],
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Copy a stored version to be a model's newest: to roll out, or to roll back."""
    model, colon, version = source.partition(":")
    if colon and not (version.isascii() and version.isdigit() and version.strip("0")):
        raise typer.BadParameter(f"{source!r:.140} must be a name, or a name and a number: ffn:3")
    with connect(url, api_key) as client:
        answer = client.promote(model, name, version=version.lstrip("0") or None)
    warn_of_changes(answer)
    if as_json:
        print_json(answer)
    else:
        say(f"{name} is at version {answer['version']}, which equals {source}")


def warn_of_changes(answer: dict[str, Any]) -> None:
    for change in answer.get("changes", ()):
        warn(f"this changes the inputs or outputs of {answer['name']}: {change}")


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
    if "created" not in model:  # a server of the first release
        return cells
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
    """Save a served model's weights to a file."""
    from sparse8 import formats
    from sparse8.formats import write_atomically
    from sparse8_cli import paths

    if output is None:
        output = Path(f"{name}.safetensors")
        if output.exists():
            raise typer.TyperException(f"{output} exists; to replace it, name it with --output")
    paths.check_output(output)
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
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Delete every version of a model, or one."""
    with connect(url, api_key) as client:
        client.delete(name, version=version)
    if as_json:
        print_json({"name": name, "version": version and str(version), "deleted": True})
    else:
        say(f"Deleted {f'version {version}' if version else 'every version'} of {name}")
