"""What a stored version looks like, found without packing it or pushing another out of memory."""

import asyncio
from typing import Any, NamedTuple

import numpy as np

from sparse8.spec import Array, density
from sparse8_service.process.executors import Executor
from sparse8_service.registry.registry import Registry
from sparse8_service.registry.signature import Signature, signature_of

_CELLS = 48, 96
_REMEMBERED = 128


class LayerPreview(NamedTuple):
    name: str
    out_features: int
    in_features: int
    sparsity: float
    #: A map of the blocks: 0 is a cell with none, and 255 one with all.
    shades: Array


class Preview(NamedTuple):
    signature: Signature
    layers: list[LayerPreview]
    sparsity: float
    card: dict[str, Any]


class Previews:
    def __init__(self, registry: Registry, executor: Executor) -> None:
        self._registry = registry
        self._executor = executor
        # A version never changes. The most recently used come last.
        self._drawn: dict[tuple[str, int], asyncio.Future[Preview]] = {}

    async def of(self, name: str, version: int) -> Preview:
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

    def _draw(self, name: str, version: int) -> Preview:
        _, definition = self._registry.read_checked(name, version)
        layers = [
            LayerPreview(
                f"layer {label}" if label.isdigit() else label,
                state.out_features,
                state.in_features,
                state.sparsity,
                np.ceil(density(state, _CELLS) * 255).astype(np.uint8),
            )
            for label, state in definition.named_layers.items()
        ]
        return Preview(
            signature_of(definition), layers, definition.sparsity, definition.metadata.card
        )
