"""Checks a call's inputs against what the graph declares, and what its tables can hold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from sparse8.errors import TensorError, shown
from sparse8.graph.analysis.input_limits import find_id_limits, find_length_limits
from sparse8.graph.graph import Graph
from sparse8.spec import values
from sparse8.spec.network import TensorSpec
from sparse8.spec.values import Array


class InputRules:
    def __init__(self, specs: Sequence[TensorSpec], graph: Graph) -> None:
        self._specs = {spec.name: spec for spec in specs}
        #: By input, the rows of the smallest table that it picks from.
        self.id_limits = find_id_limits(graph, list(self._specs))
        #: By the name of a free dimension, its greatest size.
        self.length_limits = find_length_limits(graph)
        #: Callers repeat their shapes, and checking them is a tenth of a small model's call.
        self._check_shapes = lru_cache(256)(partial(_check_shapes, specs, self.length_limits))

    def check(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """The inputs as contiguous arrays of their declared types."""
        if given.keys() != self._specs.keys():
            known = ", ".join(map(shown, self._specs))
            for name in given:
                if name not in self._specs:
                    raise TensorError(f"the input {shown(name)} is unknown; the inputs are {known}")
            missing = next(name for name in self._specs if name not in given)
            raise TensorError(f"the input {shown(missing)} is missing; the inputs are {known}")

        arrays = {name: _converted(given[name], spec) for name, spec in self._specs.items()}
        self._check_shapes(*[array.shape for array in arrays.values()])
        for name, rows in self.id_limits.items():
            ids = arrays[name]
            if ids.size and not 0 <= ids.min() <= ids.max() < rows:
                field, rule = _field(self._specs[name]), f"an id from 0 to {rows - 1}"
                values.require((ids >= 0) & (ids < rows), ids, field, rule, TensorError)
        return arrays


def _check_shapes(
    specs: Sequence[TensorSpec], length_limits: Mapping[str, int], *shapes: tuple[int, ...]
) -> None:
    sizes: dict[str, tuple[int, str]] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        for dimension, size in _free_sizes(shape, spec):
            first_size, first_name = sizes.setdefault(dimension, (size, spec.name))
            if size != first_size:
                raise TensorError(
                    f"{_has_shape(shape, spec)}; its dimension {shown(dimension)} must be "
                    f"{first_size}, as in {shown(first_name)}"
                )
            if size > length_limits.get(dimension, size):
                raise TensorError(
                    f"{_has_shape(shape, spec)}; its dimension {shown(dimension)} must be at "
                    f"most {length_limits[dimension]}, the positions that the network has"
                )


def _field(spec: TensorSpec) -> str:
    return f"the input {shown(spec.name)}"


def _has_shape(shape: tuple[int, ...], spec: TensorSpec) -> str:
    return f"{_field(spec)} has shape {list(shape)}"


def _free_sizes(shape: tuple[int, ...], spec: TensorSpec) -> Iterator[tuple[str, int]]:
    if spec.shape is None:
        return
    sizes = list(enumerate(zip(shape, spec.shape, strict=False)))
    if len(shape) != len(spec.shape) or any(fixed not in (None, it) for _, (it, fixed) in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in spec.shape)
        raise TensorError(f"{_has_shape(shape, spec)}; it must be [{wanted}]")
    yield from ((spec.dimension(axis), size) for axis, (size, fixed) in sizes if fixed is None)


def _converted(value: Any, spec: TensorSpec) -> Array:
    if type(value) is not np.ndarray or value.dtype != spec.dtype:
        value = _cast(value, spec)
    if not (value.flags.c_contiguous and value.flags.aligned):
        value = np.array(value, order="C")
    return np.asarray(value)


def _cast(value: Any, spec: TensorSpec) -> Array:
    """Any float passes as a float, and any integer or boolean that fits as one of those."""
    array = _booleans(value)
    if array is None:
        array = values.numbers(value, _field(spec), TensorError)
    # A list has no type of its own, so whole numbers may stand for floats there.
    untyped = isinstance(value, list | tuple | int) and array.dtype.kind != "b"
    if (array.dtype.kind == "f") != (spec.dtype.kind == "f") and not (
        untyped and spec.dtype.kind == "f"
    ):
        raise TensorError(f"{_field(spec)} is of type {array.dtype}; it must be {spec.dtype}")
    with np.errstate(over="ignore"):
        cast = array.astype(spec.dtype)
    if spec.dtype.kind == "f":
        fits = np.isfinite(cast) | ~np.isfinite(array)
    else:
        fits = (cast == array) & ((cast < 0) == (array < 0))
    values.require(np.asarray(fits), array, _field(spec), f"within {spec.dtype}", TensorError)
    return cast


def _booleans(value: Any) -> Array | None:
    """`values.numbers` takes none."""
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, bool) or str(getattr(first, "dtype", "")).endswith("bool"):
        with suppress(ValueError):
            if (array := np.asarray(value)).dtype.kind == "b":
                return array
    return None
