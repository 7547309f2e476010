"""From a module to an ONNX model, by running it once."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from sparse8.errors import FormatError, Sparse8Error, shown
from sparse8.runtime.network.limits import Allowance
from sparse8.runtime.network.sessions import Session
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
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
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
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        cause = shown(str(error).strip().partition("\n")[0])
        raise FormatError(f"PyTorch cannot export the model to ONNX: {cause}") from error
    return onnx.load_from_string(file.getvalue())


def agrees(
    model: onnx.ModelProto, inputs: Mapping[str, torch.Tensor], expected: Sequence[torch.Tensor]
) -> bool:
    """Whether ONNX Runtime gives these outputs."""
    try:
        session = Session(model, {}, np.inf, optimize=False)
        feed = {each.name: inputs[each.name].numpy() for each in model.graph.input}
        found = session.run(feed, Allowance(np.inf))
    except Sparse8Error:
        return False
    return all(map(is_close, found, expected))


def is_close(found: Array, expected: torch.Tensor, tolerance: float = 1e-3) -> bool:
    wanted = expected.detach().double().numpy()
    return found.shape == wanted.shape and bool(
        np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)
    )
