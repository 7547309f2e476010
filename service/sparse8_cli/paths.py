"""The files that commands write."""

import io
from pathlib import Path

import numpy as np

from sparse8.errors import ParameterError, shown
from sparse8.formats import write_atomically
from sparse8.spec import Array


def check_output(output: Path, *inputs: Path | None) -> None:
    """Refuse, before any work, an output that can't be written or would replace an input."""
    name = shown(str(output))
    if not output.parent.is_dir():
        raise ParameterError(f"the output {name} is in a directory that does not exist")
    if not output.exists():
        return
    if not output.is_file():
        raise ParameterError(f"the output {name} is a directory or a device; it must be a file")
    if any(path and output.samefile(path) for path in inputs):
        raise ParameterError(f"the output {name} is also an input; choose another name")


def write_array(path: Path, array: Array) -> None:
    buffer = io.BytesIO()
    np.save(buffer, array)
    write_atomically(path, buffer.getvalue())
