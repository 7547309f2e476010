"""The commands that talk to a server: upload, infer, list, download and delete."""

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
Scale = Annotated[float | None, Option(help="Give with its zero point.")]
ZeroPoint = Annotated[int | None, Option(help="In its tensor's type.")]


@contextmanager
def _connect(url: str, api_key: str | None) -> Iterator["Client"]:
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
    with _connect(url, api_key) as client:
        answer = client.upload(name, file, format=format, layers=layer)
    if as_json:
        return print_json(answer)
    say(f"{name} is at version {answer['version']}")
    for stored in answer["layers"]:
        shape = f"{stored['out_features']} x {stored['in_features']}"
        say(f"  {shape}, {stored['sparsity']:.1%} sparse, {size(stored['bytes'])}")


def infer(
    name: Name,
    input: Annotated[Path, Argument(help="A .npy array of floats, uint8 or int8.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a .npy file, instead of printing.")
    ] = None,
    version: Version = None,
    input_scale: Scale = None,
    input_zero_point: ZeroPoint = None,
    output_scale: Scale = None,
    output_zero_point: ZeroPoint = None,
    output_datatype: Annotated[
        Literal["UINT8", "INT8", "FP32", "INT32"] | None,
        Option(case_sensitive=False, help="The output's type."),
    ] = None,
    activation: Annotated[
        Literal["none", "relu", "gelu"] | None,
        Option(help="Use in place of the last layer's."),
    ] = None,
    dynamic: Annotated[
        Literal["tensor", "row"] | None,
        Option(help="Choose the input pair from the data."),
    ] = None,
    preserve_sparsity: Annotated[
        bool, Option("--preserve-sparsity", help="Make a dynamic pair symmetric.")
    ] = False,
    force_scale_power_of_two: Annotated[
        bool, Option("--force-scale-power-of-two", help="Round a dynamic scale up.")
    ] = False,
    reduce_range: Annotated[
        bool, Option("--reduce-range", help="Fit a dynamic pair to 7 bits.")
    ] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Run a served model on an array."""
    from sparse8_cli import paths

    x = paths.read_array(input)
    if output:
        paths.check_output(output, input)
    with _connect(url, api_key) as client:
        result = client.infer_with_details(
            name,
            x,
            version=version,
            input_scale=input_scale,
            input_zero_point=input_zero_point,
            output_scale=output_scale,
            output_zero_point=output_zero_point,
            output_datatype=output_datatype,
            activation=activation,
            dynamic=dynamic,
            preserve_sparsity=preserve_sparsity or None,
            force_scale_power_of_two=force_scale_power_of_two or None,
            reduce_range=reduce_range or None,
        )
    y = result.output
    if output:
        paths.write_array(output, y)

    pair = {} if result.scale is None else {"scale": result.scale, "zero_point": result.zero_point}
    if as_json:
        about = {"name": name, "version": result.version, "dtype": y.dtype.name, "shape": y.shape}
        return print_json(
            about | pair | ({"file": str(output)} if output else {"data": y.tolist()})
        )
    summary = f"{y.dtype} {list(y.shape)} from {name} version {result.version}"
    summary += "".join(f", {field} {value}" for field, value in pair.items())
    say(f"Wrote {output}: {summary}" if output else summary)
    if not output:
        typer.echo(y)


def list_models(url: Url = DEFAULT_URL, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List the server's models and their versions."""
    with _connect(url, api_key) as client:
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
    with _connect(url, api_key) as client:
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
    with _connect(url, api_key) as client:
        client.delete(name, version=version)
    if as_json:
        print_json({"name": name, "version": version and str(version), "deleted": True})
    else:
        say(f"Deleted {f'version {version}' if version else 'every version'} of {name}")
