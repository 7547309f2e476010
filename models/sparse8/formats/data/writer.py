"""From a model's outputs to the kind of file that an extension names."""

import io
import zipfile
from collections.abc import Mapping
from os import PathLike
from pathlib import PurePath

import numpy as np

from sparse8.advice import warn
from sparse8.errors import ParameterError, shown
from sparse8.formats.atomic import write_atomically
from sparse8.spec.values import Array

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def write_data(arrays: Mapping[str, Array], path: str | PathLike[str]) -> None:
    """As `.npz`, `.csv` or `.tsv`; under any other extension, as `.npy`."""
    name = PurePath(path)
    suffix, file = name.suffix.lower(), io.BytesIO()
    if suffix == ".npz":
        _write_archive(file, arrays)
    elif len(arrays) != 1:
        raise ParameterError(
            f"{shown(name.name)} can hold one array, and the outputs are {shown(list(arrays))}; "
            "write a .npz, or pick one with --output-name"
        )
    elif suffix in _DELIMITERS:
        _write_table(file, next(iter(arrays.values())), _DELIMITERS[suffix])
    else:
        np.save(file, next(iter(arrays.values())))
        if suffix != ".npy":
            warn(f"{shown(name.name)} is in NumPy's binary .npy format; for text, write a .csv")
    write_atomically(path, file.getvalue())


def _write_archive(file: io.BytesIO, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, so it can't save one called `file`.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _write_table(file: io.BytesIO, array: Array, delimiter: str) -> None:
    if array.ndim > 2:
        raise ParameterError(
            f"the output has shape {list(array.shape)}, and a table has only rows and columns; "
            "write a .npy or a .npz"
        )
    numbers = array.astype(np.uint8) if array.dtype == bool else array
    # `%s` gives the fewest digits that read back as the same value.
    np.savetxt(file, np.atleast_2d(numbers), "%s", delimiter)
