"""From a data file to the arrays that a model takes."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sparse8.advice import warn
from sparse8.errors import FormatError, TensorError, shown
from sparse8.formats import npy
from sparse8.formats.contents import blaming
from sparse8.formats.data import table
from sparse8.formats.data.table import CsvOptions
from sparse8.formats.limits import DEFAULT_LIMITS
from sparse8.spec import values
from sparse8.spec.values import Array

_NO_OPTIONS = CsvOptions()


class Wanted(Protocol):
    """One of a graph's inputs."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def shape(self) -> Sequence[int | None] | None: ...


def read_data(
    path: str | PathLike[str], features: int | None = None, csv: CsvOptions = _NO_OPTIONS
) -> Array:
    """A file's one array. `features` tells a chain's input from what is saved beside it."""
    found = _read(Path(path), features, csv)
    with blaming(shown(str(path))):
        return _only(found, features) if isinstance(found, Mapping) else found


def read_inputs(
    path: str | PathLike[str], inputs: Sequence[Wanted], csv: CsvOptions = _NO_OPTIONS
) -> dict[str, Array]:
    """An array for each of a graph's inputs, in that input's type."""
    names = [each.name for each in inputs]
    shape = inputs[0].shape if len(inputs) == 1 else None
    features = shape[-1] if shape and len(shape) > 1 else None
    found = _read(Path(path), features, csv)
    with blaming(shown(str(path))):
        if not isinstance(found, Mapping):
            if len(names) != 1:
                raise FormatError(
                    f"it holds one array, but the model takes {_listed(names)}; "
                    "save them by those names with numpy.savez"
                )
            is_column = shape is not None and len(shape) == 1 and found.shape[1:] == (1,)
            found = {names[0]: found[:, 0] if is_column else found}
        elif len(names) == 1 and names[0] not in found:
            found = {names[0]: _only(found, features)}
        if missing := [name for name in names if name not in found]:
            raise FormatError(
                f"it lacks the input {_listed(missing)}; its arrays are {_listed(list(found))}"
            )
        if unused := [name for name in found if name not in names]:
            warn(f"the model has no input for {_listed(unused)}, which is left out")
        return {each.name: _cast(found[each.name], each) for each in inputs}


def _read(path: Path, features: int | None, csv: CsvOptions) -> Array | dict[str, Array]:
    # The content decides, as a pipe has no extension and numpy.save takes any.
    data = path.read_bytes()
    is_zip = data.startswith((b"PK\3\4", b"PK\5\6"))
    if data.startswith(np.lib.format.MAGIC_PREFIX) or (path.suffix == ".npy" and not is_zip):
        return npy.read(data, str(path))
    with blaming(shown(str(path))):
        if not data:
            raise FormatError("it is empty")
        return read_archive(data) if is_zip else table.read(data, features, csv)


def read_archive(data: bytes) -> dict[str, Array]:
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
    return {name.removesuffix(".npy"): npy.read(content, name) for name, content in files.items()}


def _only(arrays: Mapping[str, Array], features: int | None) -> Array:
    names = list(arrays)
    if len(names) == 1:
        return arrays[names[0]]
    fitting = [name for name in names if arrays[name].shape[-1:] == (features,)]
    if "input" in names:
        fitting = ["input"]
    if len(fitting) != 1:
        raise FormatError(
            f"it holds {_listed(names)}, and the model takes one array; "
            "save that alone, or name it 'input'"
        )
    warn(f"of the arrays {_listed(names)}, {shown(fitting[0])} is taken for the input")
    return arrays[fitting[0]]


def _cast(array: Array, wanted: Wanted) -> Array:
    """Floats round to the input's precision. Nothing else may change."""
    dtype = np.dtype(wanted.dtype)
    if array.dtype == dtype or array.dtype.kind not in "biuf":
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
    kept = np.isfinite(cast) == np.isfinite(array) if dtype.kind == "f" else cast == array
    values.require(kept, array, wanted.name, f"a value of {dtype}, the input's type", TensorError)
    return cast


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(map(shown, names[:20])) + more
