"""Times a user's model beside ONNX Runtime, on made-up inputs of their shapes."""

import math
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from sparse8 import formats
from sparse8.errors import FormatError, LimitError, ParameterError, TensorError, shown
from sparse8.kernels.threads import THREAD_POOL, set_num_threads
from sparse8.onnx_runtime import onnx_runtime, reason, session_options
from sparse8.runtime import files
from sparse8.runtime.model import Model
from sparse8.runtime.network.engine import Network
from sparse8.spec import values
from sparse8.spec.network import TensorSpec
from sparse8.spec.values import Array

Shapes = Mapping[str, Sequence[int]]
#: The size of a free dimension that is not given and not the first.
_LENGTH = 128
_MAX_SAMPLE_ELEMENTS = 2**28
_FEWEST_ROUNDS = 3


class Comparison(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    #: Median seconds a call.
    ours: float
    onnxruntime: float
    #: The largest over the outputs of |ours - theirs| / |theirs|.
    difference: float


def sample_inputs(
    model: Model | Network, shapes: Shapes | None = None, sizes: Mapping[str, int] | None = None
) -> dict[str, Array]:
    """Valid random inputs. `shapes` is by input, and `sizes` by the name of a free dimension.

    The shape named "" is for every input of its rank that has none of its own.
    """
    if isinstance(model, Model):
        shape = None, model.layers[0].in_features
        spec = TensorSpec("input", np.dtype(np.float32), shape, ("rows", None))
        return _samples([spec], shapes or {}, sizes or {}, {}, {})
    rules = model.rules
    return _samples(model.inputs, shapes or {}, sizes or {}, rules.length_limits, rules.id_limits)


def compare(
    path: str | PathLike[str],
    shapes: Shapes | None = None,
    sizes: Mapping[str, int] | None = None,
    threads: int = 1,
    seconds: float = 3.0,
) -> Comparison:
    """ONNX Runtime gets the file itself if it is ONNX, and otherwise its export to ONNX."""
    before = THREAD_POOL.count
    set_num_threads(threads)
    try:
        model = files.load(path)
        session = _their_session(Path(path), model, threads)
        if isinstance(model, Network):
            inputs = sample_inputs(model, shapes, sizes)
        else:
            inputs = _samples([_spec(session.get_inputs()[0])], shapes or {}, sizes or {}, {}, {})
        ours = _caller(model, inputs, session)
        outputs = ours()
        try:
            expected = session.run(None, inputs)
        except Exception as error:  # its errors have no base class of their own
            raise TensorError(f"ONNX Runtime refuses these inputs: {reason(error)}") from None
        times = medians([ours, lambda: session.run(None, inputs)], seconds)
    finally:
        set_num_threads(before)
    difference = max(map(_difference, outputs, expected))
    return Comparison({name: x.shape for name, x in inputs.items()}, times[0], times[1], difference)


def _their_session(path: Path, model: Model | Network, threads: int) -> Any:
    is_onnx = formats.format_of(path) == "onnx"
    source = str(path) if is_onnx else formats.write(files.definition(model), "onnx")
    try:
        options = session_options(threads)
        return onnx_runtime().InferenceSession(source, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise FormatError(f"ONNX Runtime cannot open the model: {reason(error)}") from None


def _dtype(argument: Any) -> np.dtype[Any]:
    name = argument.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if name == "float" else name)


def _spec(argument: Any) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else None for size in argument.shape)
    names = tuple(size if isinstance(size, str) else None for size in argument.shape)
    return TensorSpec(argument.name, _dtype(argument), shape or None, names)


def _caller(model: Model | Network, inputs: dict[str, Array], session: Any) -> Callable[[], Any]:
    if isinstance(model, Network):
        return lambda: list(model(inputs).values())
    (x,) = inputs.values()
    datatype = {"f": "FP32", "u": "UINT8", "i": "INT8"}[_dtype(session.get_outputs()[0]).kind]
    return lambda: [model(x, output_datatype=datatype)]


def _samples(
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


def medians(calls: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """They take turns, so that both meet the same noise. Each warms its caches first."""
    times: list[list[float]] = [[] for _ in calls]
    end = perf_counter() + seconds
    while len(times[0]) < _FEWEST_ROUNDS or perf_counter() < end:
        for call, taken in zip(calls, times, strict=True):
            call()
            start = perf_counter()
            call()
            taken.append(perf_counter() - start)
    return [median(taken) for taken in times]


def _difference(ours: Array, theirs: Array) -> float:
    wide = theirs.astype(np.float64).ravel()
    return float(np.linalg.norm(ours.ravel() - wide) / (np.linalg.norm(wide) or 1))
