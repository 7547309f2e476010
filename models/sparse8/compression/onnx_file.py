"""An ONNX model as ONNX Runtime runs it. It waits in a temporary file, to spare the memory."""

import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from sparse8.compression.calibration.padding import Arrays
from sparse8.errors import FormatError, TensorError
from sparse8.onnx_runtime import onnx_runtime, reason, session_options
from sparse8.runtime import get_num_threads


class OnnxFile:
    """`write` makes the file. A call opens it, and it stays open until `close`."""

    def __init__(self, write: Callable[[Path], object]) -> None:
        folder = mkdtemp(prefix="sparse8-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.path = Path(folder, "model.onnx")
        write(self.path)
        self.nbytes = self.path.stat().st_size
        self._session: Any = None

    def open(self) -> None:
        """On as many threads as our own kernels have now."""
        options = session_options(get_num_threads())
        self.close()
        try:
            providers = ["CPUExecutionProvider"]
            self._session = onnx_runtime().InferenceSession(self.path, options, providers)
        except Exception as error:  # its errors have no base class of their own
            raise FormatError(f"ONNX Runtime cannot open the model: {reason(error)}") from None

    def close(self) -> None:
        self._session = None

    def __call__(self, batch: Arrays) -> Arrays:
        if not self._session:
            self.open()
        names = [output.name for output in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(None, dict(batch)), strict=True))
        except Exception as error:
            raise TensorError(f"the model cannot run on the samples: {reason(error)}") from None
