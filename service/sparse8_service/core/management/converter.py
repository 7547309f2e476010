"""Uploads and downloads on their way between formats: in a thread if quick, else in a child."""

from collections.abc import Sequence
from functools import partial

from sparse8 import formats
from sparse8_service.process.child import CHILD_BYTES, parses_quickly, run_in_child
from sparse8_service.process.executors import Executor
from sparse8_service.process.settings import Settings
from sparse8_service.registry import conversion
from sparse8_service.registry.trial import try_network

_HEADER_LENGTH_BYTES = 8


class Converter:
    def __init__(self, settings: Settings, executor: Executor) -> None:
        self._settings = settings
        self._executor = executor
        self._limits = formats.Limits(
            max_inflated_bytes=settings.max_inflated_bytes,
            max_features=settings.max_features,
            max_layers=settings.max_layers,
            max_json_depth=settings.max_json_depth,
            untrusted=True,
        )
        self._run_in_timed_child = partial(run_in_child, seconds=settings.max_load_seconds)

    async def to_stored(
        self, data: bytes, format: str, layers: Sequence[str] | None
    ) -> conversion.Converted:
        """Validate an upload. A network is a program, so it is also tried out."""
        job = conversion.to_stored, data, format, layers, self._limits
        converted: conversion.Converted
        if reads_quickly(data, format):
            converted = await self._executor.submit(*job)
        else:
            in_child = self._run_in_timed_child if format == "onnx" else run_in_child
            converted = await self._executor.submit(in_child, *job)
        if converted.is_network:
            trial = try_network, converted.stored, int(self._settings.max_call_bytes)
            await self._executor.submit(self._run_in_timed_child, *trial)
        return converted

    async def from_stored(self, stored: bytes, format: str, name: str, version: int) -> bytes:
        job = conversion.from_stored, stored, format, name, version, self._settings.max_output_bytes
        if format == conversion.STORED_FORMAT or (format == "json" and len(stored) <= CHILD_BYTES):
            return await self._executor.submit(*job)
        return await self._executor.submit(run_in_child, *job)


def reads_quickly(data: bytes, format: str) -> bool:
    """The size of any other format says little about the work that it takes."""
    if format == "json":
        return parses_quickly(data, len(data))
    if format != "safetensors" or len(data) > CHILD_BYTES:
        return False
    header_end = _HEADER_LENGTH_BYTES + int.from_bytes(data[:_HEADER_LENGTH_BYTES], "little")
    return parses_quickly(data, min(header_end, len(data)))
