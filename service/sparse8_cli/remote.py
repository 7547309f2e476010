"""The commands that manage the models on a server: list, download and delete."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sparse8_cli.connection import ApiKey, Url, Version, connect
from sparse8_cli.terminal import AsJson, print_json, print_table, say, size

Name = Annotated[str, Argument(help="The model's name on the server.")]


def list_models(url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List the server's models and their versions."""
    with connect(url, api_key) as client:
        models = client.models()
    if as_json:
        print_json({"models": models})
    elif models:
        columns = "name", "version", "state"
        print_table(columns, ([model[column] for column in columns] for model in models))
    else:
        say("The server has no models. Add one with `sparse8 upload NAME FILE`.")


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
