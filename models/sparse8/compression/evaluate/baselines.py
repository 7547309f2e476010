"""ONNX Runtime's float model and its own int8, which a result is judged and timed against."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from onnx import TensorProto

from sparse8.advice import warn
from sparse8.compression.calibration.padding import Arrays, Runner
from sparse8.compression.onnx_file import OnnxFile
from sparse8.onnx_runtime import onnx_runtime, reason
from sparse8.runtime import get_num_threads, is_x86_without_vnni, medians, set_num_threads

SECONDS_A_TIMING = 1.0


class Baselines:
    def __init__(self, model: OnnxFile) -> None:
        #: ONNX Runtime's dynamic quantization of the model, or None if it can't make one.
        self.int8 = _dynamic_int8(model.path)
        self._models = [each for each in (model, self.int8) if each]

    def time(
        self, ours: Sequence[Runner], batches: Sequence[Arrays]
    ) -> list[tuple[list[float], float, float | None]]:
        """Median seconds on one thread: for each of ours, the float model, and its int8."""
        before, found = get_num_threads(), []
        runs: list[Runner] = [*ours, *self._models]
        set_num_threads(1)
        try:
            for model in self._models:
                model.open()
            for batch in batches:
                times = medians([partial(run, batch) for run in runs], SECONDS_A_TIMING)
                in_int8 = times[-1] if self.int8 else None
                found.append((times[: len(ours)], times[len(ours)], in_int8))
        finally:
            set_num_threads(before)
            for model in self._models:
                model.close()
        return found


def _dynamic_int8(source: Path) -> OnnxFile | None:
    onnx_runtime()
    from onnxruntime.quantization import quantize_dynamic

    write = partial(
        quantize_dynamic,
        source,
        op_types_to_quantize=["MatMul", "Gather", "Attention", "EmbedLayerNormalization"],
        per_channel=True,
        # Where its sums saturate, 8-bit weights make a transformer answer noise.
        reduce_range=is_x86_without_vnni(),
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )
    logging.disable(logging.WARNING)
    try:
        quantized = OnnxFile(write)
        quantized.open()
        quantized.close()
        return quantized
    except Exception as error:  # it raises whatever its steps do
        warn(f"ONNX Runtime cannot quantize this model, so its int8 is absent: {reason(error)}")
        return None
    finally:
        logging.disable(logging.NOTSET)
