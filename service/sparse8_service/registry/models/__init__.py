"""Packed models behind one interface, so that nothing else asks which kind a model is."""

from collections.abc import Callable
from typing import Any

from sparse8.spec import ModelState
from sparse8_service.process.settings import Settings
from sparse8_service.registry.models.chain import ServedChain
from sparse8_service.registry.models.interface import ServedModel
from sparse8_service.registry.models.network import ServedNetwork

_KINDS: dict[str, Callable[[Any, Settings], ServedModel]] = {
    "chain": ServedChain,
    "network": ServedNetwork,
}


def pack(state: ModelState, settings: Settings) -> ServedModel:
    return _KINDS[state.kind](state, settings)
