"""ONNX Runtime's float model and its own int8, which a result is judged and timed against."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import ModelProto, TensorProto

from sparse8.advice import warn
from sparse8.compression.calibration.padding import Arrays, Runner
from sparse8.errors import FormatError, TensorError
from sparse8.onnx_runtime import onnx_runtime, reason, session_options
from sparse8.runtime import get_num_threads, is_x86_without_vnni, medians, set_num_threads

SECONDS_A_TIMING = 1.0


@dataclass(frozen=True)
class Speed:
    """Median seconds a call, on one thread."""

    shape: tuple[int, ...]
    ours: float
    onnxruntime_float: float
    onnxruntime_int8: float | None = None


class Baselines:
    def __init__(self, model: ModelProto) -> None:
        serialized = model.SerializeToString()
        #: ONNX Runtime's dynamic quantization of the model, or None if it can't make one.
        self.int8 = _dynamic_int8(serialized)
        self._on_one_thread = [session(each, 1) for each in (serialized, self.int8) if each]

    def time(self, ours: Runner, batch: Arrays) -> Speed:
        calls = [partial(run, batch) for run in (ours, *self._on_one_thread)]
        before = get_num_threads()
        set_num_threads(1)
        try:
            seconds = medians(calls, SECONDS_A_TIMING)
        finally:
            set_num_threads(before)
        return Speed(next(iter(batch.values())).shape, *seconds)


def session(model: bytes, thread_count: int | None = None) -> Runner:
    options = session_options(thread_count or get_num_threads())
    try:
        opened = onnx_runtime().InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no base class of their own
        raise FormatError(f"ONNX Runtime cannot open the model: {reason(error)}") from None
    names = [output.name for output in opened.get_outputs()]

    def run(batch: Arrays) -> Arrays:
        try:
            return dict(zip(names, opened.run(None, dict(batch)), strict=True))
        except Exception as error:
            raise TensorError(f"the model cannot run on the samples: {reason(error)}") from None

    return run


def _dynamic_int8(model: bytes) -> bytes | None:
    onnx_runtime()
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    try:
        with TemporaryDirectory() as folder:
            source, path = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            source.write_bytes(model)
            quantize_dynamic(
                source,
                path,
                ["MatMul", "Gather", "Attention", "EmbedLayerNormalization"],
                per_channel=True,
                # Where its sums saturate, 8-bit weights make a transformer answer noise.
                reduce_range=is_x86_without_vnni(),
                extra_options={"DefaultTensorType": TensorProto.FLOAT},
            )
            session(quantized := path.read_bytes(), 1)
            return quantized
    except Exception as error:  # it raises whatever its steps do
        warn(f"ONNX Runtime cannot quantize this model, so its int8 is absent: {reason(error)}")
        return None
    finally:
        logging.disable(logging.NOTSET)
