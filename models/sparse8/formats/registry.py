"""The file formats. A new one is a module with `scan`, and perhaps `write`, and a row here."""

from importlib import import_module
from os import PathLike
from pathlib import PurePath
from types import ModuleType
from typing import NamedTuple

from sparse8.errors import FormatError, shown


class Format(NamedTuple):
    name: str
    extensions: tuple[str, ...]
    module: str
    writable: bool
    holds_networks: bool = False
    holds_metadata: bool = True
    dense: bool = False
    """Whether it stores the absent blocks too, so that a small model can make a huge file."""
    refers_to_files: bool = False
    """Whether `scan` takes the folder that the file's other files are in."""

    def load(self) -> ModuleType:
        """Imported on first use, since some bring a large library with them."""
        return import_module(self.module)


_ROWS = (
    Format("json", (".json",), "sparse8.formats.json", True),
    Format(
        "safetensors", (".safetensors",), "sparse8.formats.safetensors", True, holds_networks=True
    ),
    Format("pytorch", (".pt", ".pth", ".ckpt", ".pth.tar"), "sparse8.formats.pytorch", False),
    Format("qcir", (".qcir",), "sparse8.formats.qcir", True, holds_metadata=False, dense=True),
    Format(
        "onnx",
        (".onnx",),
        "sparse8.formats.onnx",
        True,
        holds_networks=True,
        dense=True,
        refers_to_files=True,
    ),
)
FORMATS = {row.name: row for row in _ROWS}
READABLE = tuple(FORMATS)
WRITABLE = tuple(row.name for row in _ROWS if row.writable)


def format_of(path: str | PathLike[str]) -> str:
    name = PurePath(path).name
    for row in _ROWS:
        if name.lower().endswith(row.extensions):
            return row.name
    known = ", ".join(extension for row in _ROWS for extension in row.extensions)
    raise FormatError(f"the extension of {shown(name)} is unknown; it must be one of {known}")
