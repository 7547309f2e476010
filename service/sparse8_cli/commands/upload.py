"""`sparse8 upload`. Its formats are those of the library's table."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from sparse8 import formats
from sparse8_cli.options.layers import Layers
from sparse8_cli.options.server import ApiKey, Force, Name, Url, connect
from sparse8_cli.terminal import AsJson, print_json, say
from sparse8_cli.terminal.model_summary import print_served

if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[formats.READABLE]


def upload(
    name: Name,
    file: Annotated[Path, Argument(help="The model's file.")],
    layer: Layers = None,
    format: Annotated[
        Format | None, Option(help="The file's format, if its extension doesn't say.")
    ] = None,
    force: Force = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Store a model on the server, as its next version."""
    with connect(url, api_key) as client:
        answer = client.upload(name, file, format=format, layers=layer, force=force)
    if as_json:
        return print_json(answer)
    say(f"{name} is at version {answer['version']}")
    print_served(answer)
