"""Valid random inputs for a model, in the shapes that the user asks for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparse8.errors import LimitError, ParameterError, shown
from sparse8.runtime.model import Model
from sparse8.runtime.network.engine import Network
from sparse8.spec import values
from sparse8.spec.network import TensorSpec
from sparse8.spec.values import Array

Shapes = Mapping[str, Sequence[int]]
#: The size of a free dimension that is not given and not the first.
_LENGTH = 128
_MAX_SAMPLE_ELEMENTS = 2**28


def sample_inputs(
    model: Model | Network, shapes: Shapes | None = None, sizes: Mapping[str, int] | None = None
) -> dict[str, Array]:
    """Valid random inputs. `shapes` is by input, and `sizes` by the name of a free dimension.

    The shape named "" is for every input of its rank that has none of its own.
    """
    if isinstance(model, Model):
        shape = None, model.layers[0].in_features
        spec = TensorSpec("input", np.dtype(np.float32), shape, ("rows", None))
        return random_arrays([spec], shapes or {}, sizes or {}, {}, {})
    rules = model.rules
    return random_arrays(
        model.inputs, shapes or {}, sizes or {}, rules.length_limits, rules.id_limits
    )


def random_arrays(
    specs: Sequence[TensorSpec],
    shapes: Shapes,
    sizes: Mapping[str, int],
    length_limits: Mapping[str, int],
    id_limits: Mapping[str, int],
) -> dict[str, Array]:
    shapes = _by_input(specs, shapes)
    free = {
        (spec.name, axis): spec.dimension(axis)
        for spec in specs
        for axis, size in enumerate(spec.shape or ())
        if size is None
    }
    for kind, given, known in (
        ("input", shapes, [spec.name for spec in specs]),
        ("free dimension", sizes, list(dict.fromkeys(free.values()))),
    ):
        if unknown := [name for name in given if name not in known]:
            listed = ", ".join(map(shown, known)) or "none"
            raise ParameterError(f"the {kind} {shown(unknown[0])} is unknown; there are {listed}")

    chosen = dict(sizes)
    for (name, axis), dimension in free.items():
        if axis < len(shapes.get(name, ())):
            chosen.setdefault(dimension, shapes[name][axis])
    for (_, axis), dimension in free.items():
        chosen.setdefault(
            dimension, min(_LENGTH, length_limits.get(dimension, _LENGTH)) if axis else 1
        )

    random, samples = np.random.default_rng(0), {}
    for spec in specs:
        if spec.shape is None and spec.name not in shapes:
            raise ParameterError(f"the input {shown(spec.name)} has no declared shape; give one")
        axes = enumerate(spec.shape or ())
        declared = [chosen[spec.dimension(axis)] if size is None else size for axis, size in axes]
        field = f"a dimension of {shown(spec.name)}"
        shape = [
            values.integer(size, field, 1, _MAX_SAMPLE_ELEMENTS, ParameterError)
            for size in shapes.get(spec.name, declared)
        ]
        if math.prod(shape) > _MAX_SAMPLE_ELEMENTS:
            raise LimitError(
                f"the input {shown(spec.name)} would have shape {shape}; it may have at most "
                f"{_MAX_SAMPLE_ELEMENTS:,} elements"
            )
        samples[spec.name] = _sample(random, shape, spec.dtype, id_limits.get(spec.name))
    return samples


def _by_input(specs: Sequence[TensorSpec], shapes: Shapes) -> Shapes:
    named = dict(shapes)
    if (shared := named.pop("", None)) is None:
        return named
    unshaped = (spec for spec in specs if spec.name not in named)
    takers = [
        spec.name for spec in unshaped if spec.shape is None or len(spec.shape) == len(shared)
    ]
    if not takers:
        raise ParameterError(
            f"the shape {list(shared)} has {len(shared)} dimensions, and no input is left that has"
            " as many"
        )
    return dict.fromkeys(takers, shared) | named


def _sample(
    random: np.random.Generator, shape: list[int], dtype: np.dtype[Any], ids: int | None
) -> Array:
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    if ids or (dtype.kind != "b" and dtype.itemsize == 1):
        return np.asarray(random.integers(0, ids or 256, shape)).astype(dtype)
    return np.ones(shape, dtype)  # most likely a mask
