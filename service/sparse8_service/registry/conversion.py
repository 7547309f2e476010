"""Between users' files and the stored form. Nothing here imports Numba, so a child starts fast."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sparse8 import formats
from sparse8.advice import recorded_warnings
from sparse8.errors import LimitError, Sparse8Error, option
from sparse8.spec import ModelState
from sparse8_service.errors import DamagedModelError
from sparse8_service.registry.signature import Signature, signature_of

STORED_FORMAT = "safetensors"


class Converted(NamedTuple):
    stored: bytes
    is_network: bool
    signature: Signature
    warnings: list[str]


def to_stored(
    data: bytes, format: str, layers: Sequence[str] | None, limits: formats.Limits
) -> Converted:
    with recorded_warnings(quiet=True) as warnings:
        model = formats.read(data, format, layers, limits)
    # A channel takes memory even if it is empty, and an empty one takes almost none of a file.
    channels = sum(state.out_features for state in model.named_layers.values())
    if channels > 4 * limits.max_features:
        raise LimitError(
            f"the layers' out_features sum to {channels}; "
            f"the most allowed is {4 * limits.max_features}, four times {option('max_features')}"
        )
    stored = formats.write(model, STORED_FORMAT)
    return Converted(stored, model.kind == "network", signature_of(model), warnings)


def file_to_stored(path: str) -> bytes:
    """For a file of the server's own machine, which may refer to others beside it."""
    return formats.write(formats.read_file(Path(path).expanduser()), STORED_FORMAT)


def read_stored(stored: bytes) -> ModelState:
    # Lowering a limit must not lock out what is already stored.
    return formats.read(stored, STORED_FORMAT, None, formats.NO_LIMITS)


def from_stored(stored: bytes, format: str, name: str, version: int, max_dense_bytes: int) -> bytes:
    try:
        model = read_stored(stored)
    except Sparse8Error as error:
        raise DamagedModelError.of(name, version, error) from None
    dense = sum(state.out_features * state.in_features for state in model.named_layers.values())
    if formats.FORMATS[format].dense and dense > max_dense_bytes:
        raise LimitError(
            f"{format} holds dense matrices, here of {dense} bytes; "
            f"{option('max_output_bytes')} allows at most {max_dense_bytes:d}, "
            "so ask for safetensors"
        )
    return stored if format == STORED_FORMAT else formats.write(model, format)
