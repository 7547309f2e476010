"""The modules that sentence-transformers puts after an encoder, from their saved settings."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparse8.errors import FormatError, shown


def _sum(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * mask).sum(1)


#: By the name of each mode, the older setting that turns it on, and what it does.
_MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda tokens, mask: tokens[:, 0]),
    "max": ("max_tokens", lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1)),
    "mean": ("mean_tokens", lambda tokens, mask: _sum(tokens, mask) / mask.sum(1).clamp(min=1e-9)),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda tokens, mask: _sum(tokens, mask) / mask.sum(1).clamp(min=1e-9).sqrt(),
    ),
}
_ACTIVATIONS = {
    each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)
}


class Pooling(nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        on = [key.removeprefix("pooling_mode_") for key, value in settings.items() if value is True]
        older = {flag: mode for mode, (flag, _) in _MODES.items()}
        modes = settings.get("pooling_mode") or [older[flag] for flag in older if flag in on]
        self.modes = [modes] if isinstance(modes, str) else modes
        others = [flag for flag in on if f"pooling_mode_{flag}" in settings and flag not in older]
        if unknown := others + [mode for mode in self.modes or ["none"] if mode not in _MODES]:
            raise FormatError(f"the pooling {shown(unknown[0])} is not one of {', '.join(_MODES)}")

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        pooled = [_MODES[mode][1](tokens, mask[..., None].float()) for mode in self.modes]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=1)


def dense(settings: Mapping[str, Any], weights: Mapping[str, Tensor]) -> nn.Module:
    activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS or settings.get("use_residual"):
        raise FormatError(
            f"a Dense module must be a plain layer that ends in one of {', '.join(_ACTIVATIONS)}"
        )
    linear = nn.Linear(settings["in_features"], settings["out_features"], "linear.bias" in weights)
    linear.load_state_dict({name.removeprefix("linear."): x for name, x in weights.items()})
    return nn.Sequential(linear, _ACTIVATIONS[activation]())
