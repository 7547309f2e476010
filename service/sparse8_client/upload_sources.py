"""From whatever can be uploaded to a format's name and its bytes."""

import base64
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparse8_client.errors import ClientError
from sparse8_client.tensors import as_array

FORMATS = {
    ".json": "json",
    ".safetensors": "safetensors",
    ".pt": "pytorch",
    ".pth": "pytorch",
    ".ckpt": "pytorch",
    ".pth.tar": "pytorch",
    ".onnx": "onnx",
    ".qcir": "qcir",
}
PYTORCH_FIELDS = (
    *("serialization_version", "bias", "out_features_block_size", "in_features_block_size"),
    *("weight_scales", "weight_zero_points", "per_tensor", "row_block_indices"),
    *("col_block_indices", "weight_values", "out_features", "in_features"),
)


def encode_source(source: Any, format: str | None) -> tuple[str, bytes]:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return format or format_of(path), path.read_bytes()
    if isinstance(source, bytes | bytearray):
        return format or "json", bytes(source)
    own_format = "safetensors" if hasattr(source, "to_safetensors") else "json"
    if format not in (None, own_format):
        raise ClientError.about("format", f"is {format!r}; it applies only to a path or to bytes")
    if own_format == "safetensors":  # a network
        return own_format, source.to_safetensors()
    if isinstance(source, Mapping):
        document = dict(source)
    else:
        document = {"layers": [_fields(layer) for layer in getattr(source, "layers", [source])]}
        if metadata := getattr(source, "metadata", None):
            document["metadata"] = metadata.to_fields()
    return "json", json.dumps(document, default=_encode_array).encode()


def format_of(path: Path) -> str:
    for extension, format in FORMATS.items():
        if path.name.lower().endswith(extension):
            return format
    raise ClientError(
        f"{path.name!r} has the extension {path.suffix!r}; "
        f"it must be one of {', '.join(FORMATS)}, unless the format is given"
    )


def _fields(layer: Any) -> dict[str, Any]:
    if hasattr(layer, "to_state"):
        return dict(layer.to_state())
    if isinstance(layer, tuple) and len(layer) == 2 and isinstance(layer[1], str):
        layer = layer[0]  # `__getstate__` adds the class name
    if isinstance(layer, tuple | list) and len(layer) == len(PYTORCH_FIELDS):
        return dict(zip(PYTORCH_FIELDS, layer, strict=True))
    raise ClientError(
        f"the source is of type {type(layer).__name__}; it must be a path, bytes, a layer, "
        "a model, a network, a mapping of the fields or PyTorch's 12-tuple"
    )


def _encode_array(value: Any) -> Any:
    """Arrays keep their type, which tells the server that narrow indices are unsigned."""
    array = as_array(value)
    if array.dtype.kind not in "biuf":
        raise ClientError(f"a field is of type {type(value).__name__}; it must hold only numbers")
    if array.ndim != 1:
        return array.tolist()
    return {"dtype": array.dtype.name, "base64": base64.b64encode(array.tobytes()).decode()}
