"""NumPy's file of one array."""

import io
from pathlib import Path

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.spec.values import Array


def read(data: bytes, name: str) -> Array:
    """The array, of any type. `name` is the file's, for a message."""
    try:
        return np.lib.format.read_array(io.BytesIO(data))
    except Exception as cause:  # NumPy's header parser lets errors of many types through
        raise FormatError(
            f"{shown(name)} must be one array of numbers, as numpy.save writes it ({cause})"
        ) from None


def read_array(path: Path) -> Array:
    return read(path.read_bytes(), str(path))
