"""What a stored version looks like, found without packing it or pushing another out of memory."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparse8.errors import Sparse8Error
from sparse8.spec import Array, density
from sparse8_service.process.child import run_in_child
from sparse8_service.process.executors import Executor
from sparse8_service.process.settings import Settings
from sparse8_service.registry.example_inputs import Shapes, candidate_shapes, needs_a_trial
from sparse8_service.registry.registry import Registry
from sparse8_service.registry.signature import Signature, signature_of
from sparse8_service.registry.trial import find_runnable_shapes

T = TypeVar("T")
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
    def __init__(self, registry: Registry, executor: Executor, settings: Settings) -> None:
        self._registry = registry
        self._executor = executor
        self._settings = settings
        # A version never changes. The most recently used come last.
        self._found: dict[tuple[object, str, int], asyncio.Future[Any]] = {}

    async def of(self, name: str, version: int) -> Preview:
        return await self._remembered(self._draw, name, version)

    async def example_shapes(self, name: str, version: int) -> Shapes | None:
        """Shapes of inputs that the model takes, or None if no usual ones run."""
        inputs = (await self.of(name, version)).signature.inputs
        if needs_a_trial(inputs):
            return await self._remembered(self._try_shapes, name, version)
        return next(candidate_shapes(inputs))

    async def _remembered(self, find: Callable[[str, int], T], name: str, version: int) -> T:
        key = find, name, version
        found: asyncio.Future[T] | None = self._found.pop(key, None)
        if found is None:
            found = self._executor.submit(find, name, version)
        self._found[key] = found
        if len(self._found) > _REMEMBERED:
            del self._found[next(iter(self._found))]
        try:
            return await asyncio.shield(found)
        except Exception:
            self._found.pop(key, None)  # its traceback holds the file
            raise

    def _try_shapes(self, name: str, version: int) -> Shapes | None:
        stored, settings = self._registry.read(name, version), self._settings
        trial = find_runnable_shapes, stored, int(settings.max_call_bytes)
        with suppress(Sparse8Error):
            return run_in_child(*trial, seconds=settings.max_load_seconds)
        return None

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
