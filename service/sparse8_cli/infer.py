"""`sparse8 infer`. Its flags for the call are made from the library's table of parameters."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from sparse8.formats import read_array
from sparse8.spec import PARAMETERS
from sparse8_cli import paths
from sparse8_cli.flags import add_flags
from sparse8_cli.remote import DEFAULT_URL, ApiKey, Name, Url, Version, connect
from sparse8_cli.terminal import AsJson, print_json, say


def infer(
    name: Name,
    input: Annotated[Path, Argument(help="A .npy array of floats, uint8 or int8.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a .npy file, instead of printing.")
    ] = None,
    version: Version = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
    **parameters: Any,
) -> None:
    """Run a served model on an array."""
    x = read_array(input)
    if output:
        paths.check_output(output, input)
    with connect(url, api_key) as client:
        result = client.infer_with_details(name, x, version=version, **parameters)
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


def _flag(name: str) -> Any:
    parameter = PARAMETERS[name]
    kind: Any = Literal[parameter.choices] if parameter.choices else parameter.kind
    option = Option(
        "--" + name.replace("_", "-"),
        help=parameter.summary,
        case_sensitive=not "".join(parameter.choices).isupper(),  # fp32 will do for FP32
    )
    return Annotated[kind | None, option]


add_flags(infer, {name: _flag(name) for name in PARAMETERS})
