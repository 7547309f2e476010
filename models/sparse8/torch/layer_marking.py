"""Traces a module so that each chosen layer is one node of ours."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from sparse8.errors import Sparse8Error, TensorError
from sparse8.spec.network import DOMAIN, LAYER_OPERATOR
from sparse8.torch.forward_call import ForwardCall, Positional
from sparse8.torch.modules import Linear, copy_with
from sparse8.torch.tracing import traced


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, marked: "Marked") -> Tensor:
        return nn.functional.linear(x, marked.weight.to(x.dtype), marked.bias)

    @staticmethod
    def symbolic(graph: Any, x: Any, marked: "Marked") -> Any:
        y = graph.op(f"{DOMAIN}::{LAYER_OPERATOR}", x, layer_s=marked.name)
        sizes = x.type().varyingSizes()
        return y.setType(
            x.type().with_sizes([*sizes[:-1], len(marked.weight)]) if sizes else x.type()
        )


class Marked(nn.Module):
    """Computes a layer in float, and leaves its name in a trace."""

    def __init__(self, name: str, weight: Tensor, bias: Tensor | None, like: nn.Module) -> None:
        super().__init__()
        self.name, self.weight, self.bias = name, weight, bias
        self.out_features, self.in_features = weight.shape
        self._smoothed = like.smoothed if isinstance(like, Linear) else None
        self._relu = isinstance(like, Linear) and like.relu

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Node.apply(self._smoothed(x) if self._smoothed else x, self)
        return y.relu() if self._relu else y


@contextmanager
def module_by_module() -> Iterator[None]:
    """Without PyTorch's fused transformer kernels, which call no layer and cannot be exported."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def results(
    module: nn.Module, call: ForwardCall, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    try:
        with module_by_module():
            found = call.run(module, tensors)
    except Sparse8Error:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        raise TensorError(f"the module cannot run on a sample: {error}") from error
    if not found:
        raise TensorError(
            "the module gives no tensor; it must give one, or a tuple or dict of them"
        )
    return found


def padded(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With a last token masked, where a tensor is all ones as a mask with no padding is.

    Given no padding, a model may skip its mask, and its trace would then have none.
    """
    found = dict(tensors)
    for name, x in tensors.items():
        if x.ndim == 2 and x.shape[1] > 1 and (x == 1).all():
            found[name] = x.clone()
            found[name][-1, -1] = 0
    return found


def marked_trace(
    module: nn.Module,
    replacements: Mapping[nn.Module, nn.Module],
    call: ForwardCall,
    free: Mapping[str, Mapping[int, str]],
) -> onnx.ModelProto:
    marked, example = copy_with(module, replacements), padded(call.tensors)
    outputs = list(results(marked, call, example))
    with module_by_module():
        model = traced(Positional(marked, call), list(example.values()), free, outputs)
    imports = [each for each in model.opset_import if each.domain != DOMAIN]
    model.ClearField("opset_import")
    model.opset_import.extend(imports)
    return model
