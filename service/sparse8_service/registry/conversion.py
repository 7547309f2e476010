"""Between users' files and the stored form. Nothing here imports Numba, so a child starts fast."""

import sys
from collections.abc import Sequence

from sparse8 import formats
from sparse8.errors import LimitError, Sparse8Error
from sparse8.spec import LayerState
from sparse8_service.errors import DamagedModelError

STORED_FORMAT = "safetensors"
# Lowering a limit must not lock out what is already stored.
_NO_LIMITS = formats.Limits(
    max_inflated_bytes=sys.maxsize, max_features=sys.maxsize, max_layers=sys.maxsize
)


def to_stored(
    data: bytes, format: str, layers: Sequence[str] | None, limits: formats.Limits
) -> bytes:
    states = formats.scan(data, format, limits).pick(layers, limits)
    # A channel takes memory even if it is empty, and an empty one takes almost none of a file.
    channels = sum(state.out_features for state in states)
    if channels > 4 * limits.max_features:
        raise LimitError(
            f"the layers' out_features sum to {channels}; "
            f"the most allowed is {4 * limits.max_features}, four times max_features"
        )
    return formats.write(states, STORED_FORMAT)


def read_stored(stored: bytes) -> list[LayerState]:
    return formats.scan(stored, STORED_FORMAT, _NO_LIMITS).pick(None, _NO_LIMITS)


def from_stored(stored: bytes, format: str, name: str, version: int, max_dense_bytes: int) -> bytes:
    try:
        states = read_stored(stored)
    except Sparse8Error as error:
        raise DamagedModelError.of(name, version, error) from None
    dense = sum(state.out_features * state.in_features for state in states)
    if format in ("qcir", "onnx") and dense > max_dense_bytes:
        raise LimitError(
            f"{format} holds dense matrices, here of {dense} bytes; max_output_bytes allows "
            f"at most {max_dense_bytes:d}, so ask for json or safetensors"
        )
    return stored if format == STORED_FORMAT else formats.write(states, format)
