"""Between users' files and the stored form. Nothing here imports Numba, so a child starts fast."""

import sys
from collections.abc import Sequence

from sparse8 import formats
from sparse8.errors import Sparse8Error
from sparse8.state import LayerState
from sparse8_service.errors import DamagedModelError

STORED_FORMAT = "safetensors"
# Lowering a limit must not lock out what is already stored.
_NO_LIMITS = formats.Limits(
    max_inflated_bytes=sys.maxsize, max_features=sys.maxsize, max_layers=sys.maxsize
)


def to_stored(
    data: bytes, format: str, layers: Sequence[str] | None, limits: formats.Limits
) -> bytes:
    return formats.write(formats.read(data, format, layers, limits), STORED_FORMAT)


def read_stored(stored: bytes) -> list[LayerState]:
    return formats.read(stored, STORED_FORMAT, None, _NO_LIMITS)


def from_stored(stored: bytes, format: str, name: str, version: int) -> bytes:
    try:
        states = read_stored(stored)
    except Sparse8Error as error:
        raise DamagedModelError.of(name, version, error) from None
    return stored if format == STORED_FORMAT else formats.write(states, format)
