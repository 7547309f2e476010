"""The files that commands write."""

import csv
import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sparse8.advice import warn
from sparse8.errors import ParameterError, shown
from sparse8.formats import write_atomically
from sparse8.spec import Array
from sparse8_cli.data.number_formats import is_number

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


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


def write_outputs(
    arrays: Mapping[str, Array], path: Path, labels: Sequence[str] = (), is_batch: bool = True
) -> None:
    """As `.npz`, `.csv` or `.tsv`, and otherwise as `.npy`. `labels` are the class names.

    `is_batch` says that a vector has a value for each sample, and is not one sample's row.
    """
    suffix, file = path.suffix.lower(), io.BytesIO()
    if suffix == ".npz":
        _write_archive(file, arrays)
    elif suffix in _DELIMITERS:
        tables = arrays if is_batch else {name: np.atleast_2d(y) for name, y in arrays.items()}
        file.write(_as_table(tables, labels, _DELIMITERS[suffix]).encode())
    elif len(arrays) != 1:
        raise ParameterError(
            f"{shown(path.name)} can hold one array, and the outputs are {shown(list(arrays))}; "
            "write a .npz, or pick one with --output-name"
        )
    else:
        np.save(file, next(iter(arrays.values())))
        if suffix != ".npy":
            warn(f"{shown(path.name)} is in NumPy's binary .npy format; for text, write a .csv")
    write_atomically(path, file.getvalue())


def _write_archive(file: io.BytesIO, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, so it can't save one called `file`.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _as_table(arrays: Mapping[str, Array], labels: Sequence[str], delimiter: str) -> str:
    """A row for each sample, with several outputs side by side."""
    blocks = {name: _as_columns(array) for name, array in arrays.items()}
    if len({len(block) for block in blocks.values()}) > 1:
        raise ParameterError(
            f"the outputs {shown(list(arrays))} differ in their number of rows; "
            "write a .npz, or pick one with --output-name"
        )
    scores = [name for name, array in arrays.items() if array.shape[1:] == (len(labels),)]
    header: list[str] = []
    for name, block in blocks.items():
        if name in scores:
            header += labels if len(scores) == 1 else [f"{name}.{label}" for label in labels]
        elif block.shape[1] == 1:
            header.append(name)
        else:
            header += (f"{name}.{column}" for column in range(block.shape[1]))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    if scores or len(blocks) > 1:
        writer.writerow(map(spreadsheet_text, header))
    for parts in zip(*blocks.values(), strict=True):
        # A NumPy scalar's `str` has the fewest digits that read back as the same value.
        writer.writerow(str(value) for part in parts for value in part)
    return text.getvalue()


def _as_columns(array: Array) -> Array:
    if array.ndim > 2:
        raise ParameterError(
            f"the output has shape {list(array.shape)}, and a table has only rows and columns; "
            "write a .npy or a .npz"
        )
    numbers = array.astype(np.uint8) if array.dtype == bool else array
    return numbers if array.ndim == 2 else numbers.reshape(-1, 1)


def spreadsheet_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number(cell)
    return f"'{cell}" if is_formula else cell
