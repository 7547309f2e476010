"""`sparse8 upload`. Its formats are those of the library's table."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from sparse8 import formats
from sparse8_cli.connection import ApiKey, Url, connect
from sparse8_cli.files import Layers
from sparse8_cli.listing import print_stored
from sparse8_cli.remote import Name, warn_of_changes
from sparse8_cli.terminal import AsJson, print_json, say, warn
from sparse8_cli.wording import in_flags

if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[formats.READABLE]


def upload(
    name: Name,
    file: Annotated[Path, Argument(help="A chain or a network, in any format of --format.")],
    layer: Layers = None,
    format: Annotated[
        Format | None, Option(help="The file's format, if its extension doesn't say.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Store a file on the server as the next version of a model."""
    with connect(url, api_key) as client:
        answer = client.upload(name, file, format=format, layers=layer)
    for warning in answer.get("warnings", ()):
        warn(in_flags(warning))
    warn_of_changes(answer)
    if as_json:
        return print_json(answer)
    say(f"{name} is at version {answer['version']}")
    print_stored(answer)
