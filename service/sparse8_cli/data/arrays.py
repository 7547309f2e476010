"""From a `.npy`, a `.npz` or a CSV to the arrays that a model takes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sparse8.advice import warn
from sparse8.errors import FormatError, ParameterError, TensorError, blaming, shown
from sparse8.formats import parse_npy, parse_npz
from sparse8.spec import Array, values
from sparse8_cli.data import numeric_csv
from sparse8_cli.data.numeric_csv import NumericTable
from sparse8_cli.data.table import listed
from sparse8_cli.options.data import DataOptions

_NO_OPTIONS = DataOptions()
#: A table's values pass through float64, which holds every integer below this.
_EXACT_INTEGERS = 2**53

Names = tuple[str, ...]


class InputSpec(Protocol):
    """One of a graph's inputs."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def shape(self) -> Sequence[int | None] | None: ...


def read_array(
    path: Path,
    features: int | None = None,
    options: DataOptions = _NO_OPTIONS,
    columns: Sequence[str] = (),
) -> tuple[Array, Names]:
    """A chain's input, and the names of its columns if the file has them.

    `columns` are the model's own names, by which a CSV's columns are then picked and ordered.
    """
    found = _read(path, features, columns, options)
    if isinstance(found, NumericTable):
        return found.values, found.names
    with blaming(shown(str(path))):
        return _pick(found, "input", options.array) if isinstance(found, Mapping) else found, ()


def read_inputs(
    path: Path,
    inputs: Sequence[InputSpec],
    options: DataOptions = _NO_OPTIONS,
    columns: Sequence[str] = (),
) -> tuple[dict[str, Array], Names]:
    """As `read_array`, for a graph: an array for each input, in that input's type."""
    names = [each.name for each in inputs]
    shape = inputs[0].shape
    if len(inputs) > 1:
        columns = names if all(map(_takes_one_column, inputs)) else ()
    features = shape[-1] if len(inputs) == 1 and shape and len(shape) > 1 else None
    found = _read(path, features, columns, options)
    arrays: Mapping[str, Array]
    with blaming(shown(str(path))):
        if isinstance(found, NumericTable):
            arrays = _from_table(found, inputs)
        elif isinstance(found, Mapping):
            arrays = _from_archive(found, names, options.array)
        else:
            arrays = _from_one_array(found, inputs)
        cast = {each.name: _cast(arrays[each.name], each) for each in inputs}
    return cast, found.names if isinstance(found, NumericTable) else ()


def _read(
    path: Path, features: int | None, columns: Sequence[str], options: DataOptions
) -> Array | dict[str, Array] | NumericTable:
    # The content decides, as a pipe has no extension and numpy.save takes any.
    data = path.read_bytes()
    is_zip = data.startswith((b"PK\3\4", b"PK\5\6"))
    if options.array is not None and not is_zip:
        raise ParameterError(f"--array is for a .npz, and {shown(str(path))} is not one")
    if data.startswith(np.lib.format.MAGIC_PREFIX) or (path.suffix == ".npy" and not is_zip):
        return parse_npy(data, str(path))
    with blaming(shown(str(path))):
        if not data:
            raise FormatError("it is empty")
        if is_zip:
            return parse_npz(data)
        return numeric_csv.read(data, features, columns, options)


def _takes_one_column(spec: InputSpec) -> bool:
    return bool(spec.shape) and tuple(spec.shape or ())[1:] in ((), (1,))


def _from_table(table: NumericTable, inputs: Sequence[InputSpec]) -> dict[str, Array]:
    if len(inputs) == 1 or not all(map(_takes_one_column, inputs)):
        arrays = _from_one_array(table.values, inputs)
    elif table.names:
        columns = zip(inputs, table.values.T, strict=True)
        arrays = {each.name: _shaped(column[:, None].copy(), each) for each, column in columns}
    else:
        names = listed([each.name for each in inputs])
        raise FormatError(f"it has no header, and the model takes the columns {names} by name")
    for each in inputs:
        if np.dtype(each.dtype).kind in "iu":
            x = arrays[each.name]
            rule = "below 2**53 to be exact in a CSV; save larger integers in a .npz"
            values.require(abs(x) < _EXACT_INTEGERS, x, each.name, rule, TensorError)
    return arrays


def _from_one_array(array: Array, inputs: Sequence[InputSpec]) -> dict[str, Array]:
    if len(inputs) != 1:
        raise FormatError(
            f"it holds one array, but the model takes {listed([each.name for each in inputs])}; "
            "save them by those names with numpy.savez"
        )
    return {inputs[0].name: _shaped(array, inputs[0])}


def _shaped(array: Array, spec: InputSpec) -> Array:
    is_vector = spec.shape is not None and len(spec.shape) == 1
    return array[:, 0] if is_vector and array.shape[1:] == (1,) else array


def _from_archive(
    arrays: Mapping[str, Array], names: Sequence[str], chosen: str | None
) -> Mapping[str, Array]:
    if len(names) == 1:
        return {names[0]: _pick(arrays, names[0] if names[0] in arrays else "input", chosen)}
    if chosen is not None:
        raise ParameterError(f"--array picks one array, and the model takes {listed(names)}")
    if missing := [name for name in names if name not in arrays]:
        raise FormatError(
            f"it lacks the input {listed(missing)}; its arrays are {listed(list(arrays))}"
        )
    if unused := [name for name in arrays if name not in names]:
        warn(f"the model has no input for {listed(unused)}, which is left out")
    return arrays


def _pick(arrays: Mapping[str, Array], input_name: str, chosen: str | None) -> Array:
    """The array that the user names, or that has the input's name, or the only one."""
    names = list(arrays)
    if chosen is not None:
        if chosen not in arrays:
            raise ParameterError(f"--array is {shown(chosen)}; it must be one of {listed(names)}")
        return arrays[chosen]
    if input_name in arrays:
        return arrays[input_name]
    if len(names) > 1:
        raise FormatError(f"it holds {listed(names)}; say which is the input with --array")
    return arrays[names[0]]


def _cast(array: Array, spec: InputSpec) -> Array:
    """Floats round to the input's precision. Nothing else may change."""
    dtype = np.dtype(spec.dtype)
    if array.dtype == dtype or array.dtype.kind not in "biuf":
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
    kept = np.isfinite(cast) == np.isfinite(array) if dtype.kind == "f" else cast == array
    values.require(kept, array, spec.name, f"a value of {dtype}, the input's type", TensorError)
    return cast
