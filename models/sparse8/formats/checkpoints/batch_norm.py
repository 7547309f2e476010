"""A batch norm at inference is `x * gain + shift`, so a linear layer beside it can absorb it."""

from dataclasses import dataclass

import numpy as np

from sparse8.advice import option
from sparse8.errors import FormatError, shown
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.checkpoints.effective_weights import EffectiveWeights
from sparse8.formats.pytorch.module_tree import Module, join
from sparse8.spec import values
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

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
        parameters = EffectiveWeights(checkpoint.tensors)
        names = set(module.tensor_names) - {"num_batches_tracked"}
        found = {name: parameters.read(join(module.path, name)) for name in names}
        variance, epsilon = found["running_var"], module.attributes.get("eps")
        if any(array.shape != (variance.size,) for array in found.values()):
            raise FormatError(f"the tensors of {module.label} must be vectors of one length")
        if not isinstance(epsilon, int | float):
            if given is None:
                raise FormatError(
                    f"the file doesn't record the eps of the batch norm {shown(module.path)}; "
                    f"give it with {option('norm_eps')} (PyTorch's default is 1e-5, Keras's 1e-3)"
                )
            epsilon = given
        with np.errstate(all="ignore"):
            gain = found.get("weight", 1) / np.sqrt(variance + epsilon)
            shift = found.get("bias", 0) - found["running_mean"] * gain
        values.finite_floats(np.stack([gain, shift]), module.label, FormatError)
        return cls(module.path, gain, shift)

    def after(self, layer: FloatLayer) -> FloatLayer:
        self._check_width(layer, layer.out_features)
        return layer.followed_by(self.gain, self.shift, self.name)

    def before(self, layer: FloatLayer) -> FloatLayer:
        self._check_width(layer, layer.in_features)
        if layer.input_qparams:
            raise FormatError(f"{shown(layer.name)} quantizes what {shown(self.name)} gives")
        return layer.preceded_by(self.gain, self.shift, self.name)

    def _check_width(self, layer: FloatLayer, width: int) -> None:
        if len(self.gain) != width:
            raise FormatError(
                f"the batch norm {shown(self.name)} has {len(self.gain)} features; "
                f"to fold into {shown(layer.name)} it must have {width}"
            )
