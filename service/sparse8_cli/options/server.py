"""Reaching a server: the flags for it, and a client that shows its transfers."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sparse8_cli.terminal import progress_bar, warn

if TYPE_CHECKING:
    from sparse8_client import Client

DEFAULT_URL = "http://127.0.0.1:8000"
LARGE_TRANSFER = 4 << 20

Url = Annotated[
    str | None,
    Option(envvar="SPARSE8_URL", help=f"The server's address. By default, {DEFAULT_URL}."),
]
ApiKey = Annotated[str | None, Option(envvar="SPARSE8_API_KEY", help="The server's API key.")]
Version = Annotated[int | None, Option(help="The version to use. By default, the latest.")]
Name = Annotated[str, Argument(help="The model's name on the server.")]
Force = Annotated[
    bool, Option("--force", help="Go ahead even if this breaks the model's current callers.")
]


@contextmanager
def connect(url: str | None, api_key: str | None) -> Iterator["Client"]:
    from rich.progress import DownloadColumn, TransferSpeedColumn

    from sparse8_client import Client

    with _printing_warnings(), progress_bar(DownloadColumn(), TransferSpeedColumn()) as bar:
        tasks = {
            "send": bar.add_task("Sending", visible=False),
            "receive": bar.add_task("Receiving", visible=False),
        }

        def show(direction: str, done: int, total: int | None) -> None:
            if (total or done) >= LARGE_TRANSFER:
                bar.update(tasks[direction], completed=done, total=total or done, visible=True)

        with Client(DEFAULT_URL if url is None else url, api_key, progress=show) as client:
            yield client


@contextmanager
def _printing_warnings() -> Iterator[None]:
    from sparse8_client import ServerWarning

    with warnings.catch_warnings(action="always", category=ServerWarning):
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        yield
