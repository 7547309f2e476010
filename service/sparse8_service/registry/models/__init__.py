"""Packed models behind one interface, so that nothing else asks which kind a model is."""

from collections.abc import Callable
from typing import Any

from sparse8.spec import ModelState
from sparse8_service.process.settings import Settings
from sparse8_service.registry.models.chain import PackedChain
from sparse8_service.registry.models.interface import PackedModel
from sparse8_service.registry.models.network import PackedNetwork

_KINDS: dict[str, Callable[[Any, Settings], PackedModel]] = {
    "chain": PackedChain,
    "network": PackedNetwork,
}


def pack(state: ModelState, settings: Settings) -> PackedModel:
    return _KINDS[state.kind](state, settings)
