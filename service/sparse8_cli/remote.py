"""The commands that manage the models on a server: upload, list, download and delete."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from sparse8_cli.files import Layers
from sparse8_cli.terminal import AsJson, print_json, print_table, progress_bar, say, size

if TYPE_CHECKING:
    from sparse8_client import Client

DEFAULT_URL = "http://127.0.0.1:8000"
LARGE_TRANSFER = 4 << 20

Name = Annotated[str, Argument(help="The model's name on the server.")]
Url = Annotated[str, Option(envvar="SPARSE8_URL", help="The server's address.")]
ApiKey = Annotated[str | None, Option(envvar="SPARSE8_API_KEY", help="The server's bearer key.")]
Version = Annotated[int | None, Option(help="The version to use. By default, the latest.")]


@contextmanager
def connect(url: str, api_key: str | None) -> Iterator["Client"]:
    from rich.progress import DownloadColumn, TransferSpeedColumn

    from sparse8_client import Client

    with progress_bar(DownloadColumn(), TransferSpeedColumn()) as bar:
        tasks = {
            "send": bar.add_task("Sending", visible=False),
            "receive": bar.add_task("Receiving", visible=False),
        }

        def show(direction: str, done: int, total: int | None) -> None:
            if (total or done) >= LARGE_TRANSFER:
                bar.update(tasks[direction], completed=done, total=total or done, visible=True)

        with Client(url, api_key, progress=show) as client:
            yield client


def upload(
    name: Name,
    file: Annotated[Path, Argument(help="A .safetensors, .json, .pt, .onnx or .qcir file.")],
    layer: Layers = None,
    format: Annotated[
        Literal["safetensors", "json", "pytorch", "onnx", "qcir"] | None,
        Option(help="The file's format, if its extension doesn't say."),
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Store a file on the server as the next version of a model."""
    with connect(url, api_key) as client:
        answer = client.upload(name, file, format=format, layers=layer)
    if as_json:
        return print_json(answer)
    say(f"{name} is at version {answer['version']}")
    for stored in answer["layers"]:
        shape = f"{stored['out_features']} x {stored['in_features']}"
        say(f"  {shape}, {stored['sparsity']:.1%} sparse, {size(stored['bytes'])}")


def list_models(url: Url = DEFAULT_URL, api_key: ApiKey = None, as_json: AsJson = False) -> None:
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
            "--output", "-o", help="A .safetensors, .json or .qcir. By default, NAME.safetensors."
        ),
    ] = None,
    version: Version = None,
    url: Url = DEFAULT_URL,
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
    url: Url = DEFAULT_URL,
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
