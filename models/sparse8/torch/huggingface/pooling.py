"""sentence-transformers' pooling modes, from a Pooling module's config.json."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparse8.errors import FormatError, shown

#: Each mode, by the older setting that turns it on. Several are joined in this order.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Pooling(nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        flags = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
        older = [mode for flag, mode in _MODES.items() if flag in flags]
        older += [flag for flag in flags if flag not in _MODES]
        modes = settings.get("pooling_mode") or older or "mean"
        self.modes = [modes] if isinstance(modes, str) else list(modes)
        for mode in self.modes:
            if mode not in _MODES.values():
                known = ", ".join(_MODES.values())
                raise FormatError(f"the pooling {shown(mode)} is not one of {known}")
        self.includes_prompt = bool(settings.get("include_prompt", True))
        #: Whether the first token is at position 0. Then the last block need compute no other.
        self.starts_at_zero = False

    def forward(self, tokens: Tensor, attention_mask: Tensor, pooling_mask: Tensor) -> Tensor:
        pooled = [self._pool(mode, tokens, attention_mask, pooling_mask) for mode in self.modes]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)

    def _pool(self, mode: str, tokens: Tensor, attention_mask: Tensor, mask: Tensor) -> Tensor:
        if mode == "cls":
            return tokens[:, 0] if self.starts_at_zero else _token_at(tokens, mask, 1)
        if mode == "lasttoken":
            return last_token(tokens, mask)
        if mode == "max":
            return tokens.masked_fill(mask[..., None] == 0, -1e9).amax(1)
        weights = (mask * attention_mask.cumsum(1) if mode == "weightedmean" else mask)[..., None]
        total = weights.float().sum(1).clamp(min=1e-9)
        divisor = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
        return (tokens * weights.float()).sum(1) / divisor


def last_token(tokens: Tensor, mask: Tensor) -> Tensor:
    return _token_at(tokens, mask, mask.sum(1, keepdim=True))


def _token_at(tokens: Tensor, mask: Tensor, place: Tensor | int) -> Tensor:
    """The token that has this place, from 1, among those that the mask keeps."""
    is_wanted = (mask.cumsum(1) == place).float() * mask.float()
    return (tokens * is_wanted[..., None]).sum(1)
