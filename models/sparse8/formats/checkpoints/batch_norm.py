"""A batch norm at inference is `x * gain + shift`, so a linear layer beside it can absorb it."""

from dataclasses import dataclass, replace

import numpy as np

from sparse8.advice import option, warn
from sparse8.errors import FormatError, shown
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.checkpoints.parameters import Parameters
from sparse8.formats.pytorch.modules import Module, join
from sparse8.spec import values
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

DEFAULT_EPSILON = 1e-5
_STATISTICS = {"running_mean", "running_var"}
_TENSORS = {*_STATISTICS, "weight", "bias", "num_batches_tracked"}


def is_batch_norm(module: Module) -> bool:
    is_class = module.is_torchs and module.class_name in ("BatchNorm1d", "SyncBatchNorm")
    return (is_class or not module.kind) and _STATISTICS <= set(module.tensor_names) <= _TENSORS


@dataclass(frozen=True, eq=False)
class BatchNorm:
    name: str
    gain: Array
    shift: Array

    @classmethod
    def read(cls, checkpoint: Checkpoint, module: Module, given: float | None) -> "BatchNorm":
        """`given` is the epsilon to use if the file has none, as in a state dict."""
        parameters = Parameters(checkpoint.tensors)
        names = set(module.tensor_names) - {"num_batches_tracked"}
        found = {name: parameters.read(join(module.path, name)) for name in names}
        variance, epsilon = found["running_var"], module.attributes.get("eps")
        if any(array.shape != (variance.size,) for array in found.values()):
            raise FormatError(f"the tensors of {module.label} must be vectors of one length")
        if not isinstance(epsilon, int | float):
            epsilon = DEFAULT_EPSILON if given is None else given
            if given is None:
                warn(
                    "the file doesn't record its batch norms' eps, so PyTorch's default of "
                    f"{epsilon} is used; to state it, give {option('norm_eps')}"
                )
        with np.errstate(all="ignore"):
            gain = found.get("weight", 1) / np.sqrt(variance + epsilon)
            shift = found.get("bias", 0) - found["running_mean"] * gain
        values.finite_floats(np.stack([gain, shift]), module.label, FormatError)
        return cls(module.path, gain, shift)

    def after(self, layer: FloatLayer) -> FloatLayer:
        self._check_width(layer, layer.out_features)
        bias = self.shift if layer.bias is None else layer.bias * self.gain + self.shift
        return self._folded(layer, layer.weight * self.gain[:, None], bias)

    def before(self, layer: FloatLayer) -> FloatLayer:
        self._check_width(layer, layer.in_features)
        if layer.input_qparams:
            raise FormatError(f"{shown(layer.name)} quantizes what {shown(self.name)} gives")
        bias = layer.weight @ self.shift + (0 if layer.bias is None else layer.bias)
        return self._folded(layer, layer.weight * self.gain, bias)

    def _folded(self, layer: FloatLayer, weight: Array, bias: Array) -> FloatLayer:
        return replace(layer, weight=weight, bias=bias, folded=(*layer.folded, self.name))

    def _check_width(self, layer: FloatLayer, width: int) -> None:
        if len(self.gain) != width:
            raise FormatError(
                f"the batch norm {shown(self.name)} has {len(self.gain)} features; "
                f"to fold into {shown(layer.name)} it must have {width}"
            )
