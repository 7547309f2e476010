"""JSON: one state, or `{"layers": [state, ...], "metadata": {...}}`."""

from json import detect_encoding
from typing import Any

import numpy as np
import orjson

from sparse8.errors import FormatError, LimitError, StateError, shown
from sparse8.formats.contents import Contents
from sparse8.formats.limits import Limits
from sparse8.spec.metadata import Metadata
from sparse8.spec.model import ChainState

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def parse(data: bytes, max_depth: int) -> Any:
    """JSON in UTF-8, UTF-16 or UTF-32, with or without a byte order mark, as Python values."""
    try:
        encoding = detect_encoding(data)
        utf8 = data if encoding == "utf-8" else data.decode(encoding).encode()
        _check_depth(utf8, max_depth)
        return orjson.loads(utf8)
    except (UnicodeError, orjson.JSONDecodeError) as cause:
        raise FormatError(f"the data is not valid JSON: {cause}") from None


def _check_depth(utf8: bytes, max_depth: int) -> None:
    if b"\\" in utf8:
        utf8 = utf8.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = utf8.translate(None, _NOT_STRUCTURE)
    if structure.count(b"[") + structure.count(b"{") <= max_depth:
        return
    marks = np.frombuffer(structure, np.uint8)
    steps = _DEPTH_STEPS[marks]
    steps[np.logical_xor.accumulate(marks == ord('"'))] = 0  # brackets inside strings
    depth = int(steps.cumsum(dtype=np.int32).max())
    if depth > max_depth:
        raise LimitError(
            f"the JSON is nested {depth} deep; max_json_depth allows at most {max_depth}"
        )


def scan(data: bytes, limits: Limits) -> Contents:
    document = parse(data, limits.max_json_depth)
    if not isinstance(document, dict) or "layers" not in document:
        return Contents.of_chain([document], limits)
    layers = document.pop("layers")
    metadata = Metadata.parse(document.pop("metadata", {}))
    if document:
        raise StateError(
            f"the field {shown(next(iter(document)))} is unknown; "
            "beside layers only metadata is allowed"
        )
    if not isinstance(layers, list):
        raise StateError(f"layers is {shown(layers)}; it must be a list of states")
    return Contents.of_chain(layers, limits, metadata)


def write(chain: ChainState) -> bytes:
    layers = [{name: _exact(value) for name, value in state.to_fields().items()} for state in chain]
    if chain.metadata:
        document = {"layers": layers, "metadata": chain.metadata.to_fields()}
    else:
        document = layers[0] if len(layers) == 1 else {"layers": layers}
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def _exact(value: Any) -> Any:
    # Readers parse doubles, and a float32's shortest digits don't always survive rounding twice.
    is_floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(np.float64) if is_floats else value
