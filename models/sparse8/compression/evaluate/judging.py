"""Runs a result, and ONNX Runtime's float and int8 models, on the held-out samples."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from sparse8.advice import warn
from sparse8.compression.calibration.samples import Batch
from sparse8.compression.evaluate.agreement import Agreement, agreement
from sparse8.errors import FormatError, TensorError
from sparse8.kernels import cpu
from sparse8.kernels.threads import THREAD_POOL, set_num_threads
from sparse8.runtime.comparison import medians
from sparse8.runtime.model import Model
from sparse8.runtime.network.engine import Network
from sparse8.runtime.network.sessions import onnx_runtime, reason, session_options
from sparse8.spec.values import Array

#: From inputs by name to the outputs in order.
Runner = Callable[[Batch], Sequence[Array]]
SECONDS_A_RACE = 1.0


@dataclass(frozen=True)
class Speed:
    """Median seconds a call, on one thread."""

    shape: tuple[int, ...]
    ours: float
    onnxruntime_float: float
    onnxruntime_int8: float | None = None

    @property
    def speedup(self) -> float:
        """Over the faster of the two."""
        return min(self.onnxruntime_float, self.onnxruntime_int8 or np.inf) / self.ours


class Judge:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._names = [output.name for output in model.graph.output]
        self.float_runner = _session(model.SerializeToString())

    @cached_property
    def int8(self) -> tuple[Runner, int] | None:
        """ONNX Runtime's dynamic quantization of the model, and its size."""
        onnx_runtime()
        from onnxruntime.quantization import quantize_dynamic

        logging.disable(logging.WARNING)
        try:
            with TemporaryDirectory() as folder:
                source, path = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
                source.write_bytes(self._model.SerializeToString())
                operators = ["MatMul", "Gather", "Attention", "EmbedLayerNormalization"]
                quantize_dynamic(
                    source,
                    path,
                    operators,
                    per_channel=True,
                    reduce_range=_onnx_runtime_saturates(),
                    extra_options={"DefaultTensorType": TensorProto.FLOAT},
                )
                return _session(path.read_bytes()), path.stat().st_size
        except Exception as error:  # it raises whatever its steps do
            warn(f"ONNX Runtime cannot quantize this model, so its int8 is absent: {reason(error)}")
            return None
        finally:
            logging.disable(logging.NOTSET)

    def scorer(self, batches: Sequence[Batch]) -> Callable[[Runner], dict[str, Agreement]]:
        """What compares a runner's outputs on these batches with the float model's."""
        exact = list(zip(*map(self.float_runner, batches), strict=True))

        def score(runner: Runner) -> dict[str, Agreement]:
            found = zip(*map(runner, batches), strict=True)
            outputs = zip(self._names, found, exact, strict=True)
            return {name: agreement(name, ours, theirs, batches) for name, ours, theirs in outputs}

        return score

    def race(self, runner: Runner, batch: Batch, seconds: float = 0) -> Speed:
        runners = [runner, self.float_runner, *(self.int8 or ())[:1]]
        before = THREAD_POOL.count
        set_num_threads(1)
        try:
            times = medians([partial(each, batch) for each in runners], seconds or SECONDS_A_RACE)
        finally:
            set_num_threads(before)
        return Speed(next(iter(batch.values())).shape, *times)


def runner_of(model: Model | Network) -> Runner:
    if isinstance(model, Network):
        return lambda batch: list(model(batch).values())
    return lambda batch: [model(*batch.values())]


def _onnx_runtime_saturates() -> bool:
    """Whether its weights need seven bits here. With eight, a transformer answers noise."""
    has_vnni = any("vnni" in name for name in cpu.available())
    return cpu.machine() == "x86_64" and not has_vnni


def _session(model: bytes) -> Runner:
    try:
        session = onnx_runtime().InferenceSession(
            model, session_options(1), ["CPUExecutionProvider"]
        )
    except Exception as error:  # its errors have no base class of their own
        raise FormatError(f"ONNX Runtime cannot open the model: {reason(error)}") from None

    def run(batch: Mapping[str, Array]) -> Any:
        try:
            return session.run(None, batch)
        except Exception as error:
            raise TensorError(f"the model cannot run on the samples: {reason(error)}") from None

    return run
