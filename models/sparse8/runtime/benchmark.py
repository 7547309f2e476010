"""Times a user's model beside ONNX Runtime, on made-up inputs of their shapes."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from sparse8 import formats
from sparse8.errors import FormatError, TensorError
from sparse8.kernels.threads import THREAD_POOL, set_num_threads
from sparse8.onnx_runtime import onnx_runtime, reason, session_options
from sparse8.runtime import files
from sparse8.runtime.model import Model
from sparse8.runtime.network.engine import Network
from sparse8.runtime.random_inputs import Shapes, random_arrays
from sparse8.runtime.random_inputs import sample_inputs as sample_inputs
from sparse8.spec.network import TensorSpec
from sparse8.spec.values import Array

_FEWEST_ROUNDS = 3


class Comparison(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    #: Median seconds a call.
    ours: float
    onnxruntime: float
    #: The largest over the outputs of |ours - theirs| / |theirs|.
    difference: float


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
            inputs = random_arrays(
                [_spec(session.get_inputs()[0])], shapes or {}, sizes or {}, {}, {}
            )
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
