"""What a stored version looks like, found without packing it or pushing another out of memory."""

import asyncio
from typing import NamedTuple

import numpy as np

from sparse8.spec import Array, density
from sparse8_service.core.signature import Interface, interface_of
from sparse8_service.process.executors import Executor
from sparse8_service.registry.registry import Registry

_CELLS = 48, 96
_REMEMBERED = 128


class LayerPortrait(NamedTuple):
    name: str
    out_features: int
    in_features: int
    sparsity: float
    #: A map of the blocks: 0 is a cell with none, and 255 one with all.
    shades: Array


class Portrait(NamedTuple):
    interface: Interface
    layers: list[LayerPortrait]


class Portraits:
    def __init__(self, registry: Registry, executor: Executor) -> None:
        self._registry = registry
        self._executor = executor
        # A version never changes. The most recently used come last.
        self._drawn: dict[tuple[str, int], asyncio.Future[Portrait]] = {}

    async def of(self, name: str, version: int) -> Portrait:
        key = name, version
        drawing = self._drawn.pop(key, None)
        if drawing is None:
            drawing = self._executor.submit(self._draw, name, version)
        self._drawn[key] = drawing
        if len(self._drawn) > _REMEMBERED:
            del self._drawn[next(iter(self._drawn))]
        try:
            return await asyncio.shield(drawing)
        except Exception:
            self._drawn.pop(key, None)  # its traceback holds the file
            raise

    def _draw(self, name: str, version: int) -> Portrait:
        _, definition = self._registry.read_checked(name, version)
        if definition.kind == "chain":
            states = {f"layer {index}": state for index, state in definition.named_layers.items()}
        else:
            states = dict(definition.named_layers)
        layers = [
            LayerPortrait(
                label,
                state.out_features,
                state.in_features,
                state.sparsity,
                np.ceil(density(state, _CELLS) * 255).astype(np.uint8),
            )
            for label, state in states.items()
        ]
        return Portrait(interface_of(definition), layers)
