"""From a module to an ONNX model, by running it once."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch

from sparse8.errors import FormatError, Sparse8Error, shown
from sparse8.onnx_runtime import Session
from sparse8.spec.values import Array

_OPSET = 17


def traced(
    module: torch.nn.Module,
    example: Sequence[torch.Tensor],
    inputs: Mapping[str, Mapping[int, str]],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    """`inputs` has the free axes of each input, with their names."""
    file: Any = io.BytesIO()
    try:
        # The tracing exporter needs no further package, and lets a module name its own node.
        with _no_exporter_log(), torch.no_grad():
            torch.onnx.export(
                module.eval(),
                tuple(example),
                file,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes=inputs,
                opset_version=_OPSET,
                dynamo=False,
                autograd_inlining=False,
            )
    except Sparse8Error:
        raise
    except Exception as error:  # the model's own code runs here
        cause = first_line(error)
        raise FormatError(f"PyTorch cannot export the model to ONNX: {cause}") from error
    return onnx.load_from_string(file.getvalue())


@contextmanager
def _no_exporter_log() -> Iterator[None]:
    """The exporter prints its whole graph when it fails, from C++, whatever `verbose` says."""
    with mock.patch.object(torch._C, "_jit_onnx_log"), warnings.catch_warnings(action="ignore"):
        yield


def first_line(error: Exception) -> str:
    """PyTorch's messages go on with its graph."""
    line = str(error).strip().partition("\n")[0].partition("[Caused by")[0].strip()
    return shown(line or type(error).__name__)


class OnnxChecker:
    """Compares ONNX Runtime's outputs for a model with PyTorch's."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    @cached_property
    def _session(self) -> Session:
        return Session(self._model, optimize=False)

    def fault(
        self, inputs: Mapping[str, torch.Tensor], expected: Sequence[torch.Tensor]
    ) -> str | None:
        """What the model does wrong on these inputs, to end a sentence with."""
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        try:
            found = self._session.run(feed)
        except Sparse8Error as error:
            return f"fails: {shown(str(error))}"
        return None if all(map(is_close, found, expected)) else "gives other answers than PyTorch"


def is_close(found: Array, expected: torch.Tensor, tolerance: float = 1e-3) -> bool:
    wanted = expected.detach().double().numpy()
    return found.shape == wanted.shape and bool(
        np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)
    )
