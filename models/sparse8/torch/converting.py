"""Layers that are pruned or quantized already."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.ao.nn import quantized
from torch.ao.nn.sparse import quantized as sparse

from sparse8.compression.quantize.weights import quantize_layer
from sparse8.errors import ParameterError
from sparse8.runtime import SparseLinear
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer
from sparse8.torch.modules import Linear, copy_with, float_tensors, is_plain_linear, require_module

#: A few dead channels leave a smaller share of zeros than this.
_ALREADY_PRUNED = 0.25
_fused: Any = torch.ao.nn.intrinsic.quantized
#: For each class, whether it has output quantization parameters, and whether it ends in a ReLU.
_QUANTIZED = {
    sparse.Linear: (True, False),
    sparse.dynamic.Linear: (False, False),
    quantized.Linear: (True, False),
    quantized.dynamic.Linear: (False, False),
    _fused.LinearReLU: (True, True),
    _fused.dynamic.LinearReLU: (False, True),
}


def convert(module: nn.Module) -> nn.Module:
    """A copy in which sparse8 runs each linear layer that is pruned or quantized already.

    Quantized layers keep their numbers. Pruned float layers are quantized, and keep their zeros.
    """
    require_module(module)
    found = {old: new for name, old in module.named_modules() if (new := _converted(name, old))}
    if not found and not any(isinstance(each, Linear) for each in module.modules()):
        raise ParameterError(
            "the module has no linear layer that is pruned or quantized to int8; "
            "sparse8.torch.compress takes float layers"
        )
    return copy_with(module, found)


def _converted(name: str, module: Any) -> Linear | None:
    if type(module) in _QUANTIZED and module._packed_params.dtype == torch.qint8:
        is_static, relu = _QUANTIZED[type(module)]
        qparams = (float(module.scale), int(module.zero_point)) if is_static else None
        return Linear(_packed(module), qparams, relu)
    # nn.MultiheadAttention reads its projection's weight, and never calls it.
    if is_plain_linear(module) and "NonDynamicallyQuantizable" not in type(module).__name__:
        weight, bias = float_tensors(module)
        if hasattr(module, "weight_mask") or (weight == 0).float().mean() >= _ALREADY_PRUNED:
            layer = FloatLayer.parse(weight, bias, NONE, f"{name}.weight".lstrip("."))
            return Linear(SparseLinear(quantize_layer(layer)))
    return None


def _packed(module: Any) -> SparseLinear:
    if isinstance(module, sparse.Linear | sparse.dynamic.Linear):
        return SparseLinear.from_state(module._packed_params._packed_params.__getstate__()[0])
    weight, bias = module._weight_bias()
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        qparams = weight.q_scale(), weight.q_zero_point()
    else:
        qparams = weight.q_per_channel_scales().numpy(), weight.q_per_channel_zero_points().numpy()
    return SparseLinear.from_dense(
        weight.int_repr().numpy(), np.float32(qparams[0]), qparams[1], bias
    )
