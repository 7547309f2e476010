"""NumPy's files: `.npy` for one array, and `.npz` for several."""

import io
import zipfile
from pathlib import Path

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats.limits import DEFAULT_LIMITS
from sparse8.spec.values import Array


def parse_npy(data: bytes, name: str) -> Array:
    """The array, of any type. `name` is the file's, for a message."""
    try:
        return np.lib.format.read_array(io.BytesIO(data))
    except Exception as cause:  # NumPy's header parser lets errors of many types through
        raise FormatError(
            f"{shown(name)} must be one array of numbers, as numpy.save writes it ({cause})"
        ) from None


def read_array(path: Path) -> Array:
    return parse_npy(path.read_bytes(), str(path))


def parse_npz(data: bytes) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            inflated = sum(member.file_size for member in members)
            all_arrays = all(member.filename.endswith(".npy") for member in members)
            fits = inflated <= DEFAULT_LIMITS.max_inflated_bytes
            files = {m.filename: archive.read(m) for m in members if all_arrays and fits}
    except Exception as cause:  # each decompressor has errors of its own
        raise FormatError(f"it is not a whole .npz ({cause})") from None
    DEFAULT_LIMITS.check("max_inflated_bytes", inflated, "the size of its arrays")
    if not files:
        raise FormatError(
            "it is a zip file, but no .npz of arrays; "
            "save a workbook as CSV, and tensors with numpy.savez"
        )
    return {name.removesuffix(".npy"): parse_npy(content, name) for name, content in files.items()}
