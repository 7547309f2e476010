"""Plots saved as files, with the optional matplotlib."""

import io
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from sparse8.errors import ParameterError, shown
from sparse8.formats import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ParameterError(f"the image is {shown(path.name)}; it must end in .png, .svg or .pdf")
    if not find_spec("matplotlib"):
        raise ParameterError("an image needs matplotlib: pip install matplotlib")


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def save(figure: "Figure", path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix.lower()[1:])
    write_atomically(path, image.getvalue())
