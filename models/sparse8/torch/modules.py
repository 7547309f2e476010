"""The module that stands in for a linear layer, and copies of models that hold it."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparse8 import formats
from sparse8.errors import ParameterError, TensorError, shown
from sparse8.runtime import SparseLinear
from sparse8.spec.model import ChainState
from sparse8.spec.parameters import QParams
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

#: Where a compressed module keeps its model card, for `export`.
METADATA_ATTRIBUTE = "_sparse8_metadata"


class Linear(nn.Module):
    """A `SparseLinear` for CPU tensors. It is for inference: no gradient passes through it.

    With `output_qparams` it takes and gives quantized tensors. With `smoothing`, a shift and a
    gain, the layer is given `(x - shift) * gain`.
    """

    shift: Tensor | None
    gain: Tensor | None

    def __init__(
        self,
        layer: SparseLinear,
        output_qparams: QParams | None = None,
        relu: bool = False,
        smoothing: tuple[Array, Array] | None = None,
    ) -> None:
        super().__init__()
        self.layer, self.output_qparams, self.relu = layer, output_qparams, relu
        self.in_features, self.out_features = layer.in_features, layer.out_features
        for name, array in zip(("shift", "gain"), smoothing or (None, None), strict=True):
            self.register_buffer(name, None if array is None else torch.tensor(array))
        # PyTorch's own transformer layers bypass their modules, unless one has a hook.
        self.register_forward_pre_hook(_nothing)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "output_pair" in state:  # as format version 2 saved it
            state["output_qparams"] = state.pop("output_pair")
        super().__setstate__(state)

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu":
            raise TensorError(f"the input is on {x.device}; sparse8 runs on the CPU")
        if x.is_nested:  # nn.TransformerEncoder makes these of padded batches
            return torch.nested.as_nested_tensor(list(map(self.forward, x.unbind())))
        if x.is_quantized != bool(self.output_qparams):
            wanted = "a quantized tensor" if self.output_qparams else "a float tensor"
            raise TensorError(f"the input is of type {x.dtype}; it must be {wanted}")
        options: dict[str, Any] = {"activation": "relu"} if self.relu else {}
        if not self.output_qparams:
            y = self.layer(self.smoothed(x).detach().float().numpy(), **options)
            return torch.from_numpy(y).to(x.dtype)
        scale, zero_point = self.output_qparams
        options |= {"input_scale": x.q_scale(), "input_zero_point": x.q_zero_point()}
        options |= {"output_scale": scale, "output_zero_point": zero_point}
        y = self.layer(x.int_repr().numpy(), output_datatype="UINT8", **options)
        return torch._make_per_tensor_quantized_tensor(torch.from_numpy(y), scale, zero_point)

    def smoothed(self, x: Tensor) -> Tensor:
        return x if self.shift is None or self.gain is None else (x - self.shift) * self.gain

    @property
    def state(self) -> LayerState:
        return LayerState.parse(self.layer.to_state())

    @cached_property
    def weight(self) -> Tensor:
        """In float32, for code that reads a layer's weight in place of calling it."""
        state = self.state
        steps = state.to_dense() - state.weight_zero_points[:, None].astype(np.float32)
        weight = torch.from_numpy(steps * state.weight_scales[:, None])
        return weight if self.gain is None else weight * self.gain

    @cached_property
    def bias(self) -> Tensor | None:
        if (bias := self.state.bias) is None:
            return None
        return torch.tensor(bias) - (0 if self.shift is None else self.weight @ self.shift)

    def get_extra_state(self) -> Tensor:
        """The layer as a file's bytes, so that a state dict holds only tensors."""
        data = bytearray(formats.write(ChainState([self.state]), "safetensors"))
        return torch.frombuffer(data, dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.layer = SparseLinear(
            *formats.scan(state.numpy().tobytes(), "safetensors").pick(None, formats.NO_LIMITS)
        )
        self.in_features, self.out_features = self.layer.in_features, self.layer.out_features
        for name in ("weight", "bias"):
            with suppress(AttributeError):
                delattr(self, name)

    def extra_repr(self) -> str:
        return repr(self.layer).removeprefix("SparseLinear(").removesuffix(")")


def _nothing(module: nn.Module, inputs: Any) -> None:
    pass


def is_plain_linear(module: nn.Module) -> bool:
    """A subclass with code of its own is not."""
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def float_tensors(linear: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias. `torch.nn.utils.prune` brings them up to date only at a call."""
    weight, bias = (
        getattr(linear, f"{name}_orig") * getattr(linear, f"{name}_mask")
        if hasattr(linear, f"{name}_mask")
        else getattr(linear, name)
        for name in ("weight", "bias")
    )
    return weight.detach().float(), None if bias is None else bias.detach().float()


def require_module(module: Any) -> None:
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ParameterError(
            f"module is a {type(module).__name__}; it must be a torch.nn.Module, not TorchScript"
        )
    for name, parameter in module.named_parameters():
        if parameter.device.type != "cpu":
            raise ParameterError(f"{shown(name)} is on {parameter.device}; call module.cpu() first")


def copy_with(module: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """A deep copy, for inference, with some modules replaced wherever they are used."""
    copies: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    # Pruning and weight norm leave computed tensors on a module, which refuse to be copied.
    for part in module.modules():
        computed = (x for x in vars(part).values() if isinstance(x, Tensor) and not x.is_leaf)
        copies.update({id(x): x.detach().clone() for x in computed})
    return deepcopy(module, copies).eval()
