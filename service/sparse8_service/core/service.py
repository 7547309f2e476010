"""The running service: what each route does, with no HTTP in it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import orjson

from sparse8 import formats, runtime
from sparse8.errors import LimitError, TensorError
from sparse8_service import example
from sparse8_service.core.budget import Budget, Claim
from sparse8_service.core.metrics import Metrics
from sparse8_service.core.scheduler import Scheduler
from sparse8_service.http.protocol.decode import decode
from sparse8_service.http.protocol.encode import JSON_GROWTH, Pieces, encode
from sparse8_service.process.child import run_in_child
from sparse8_service.process.executors import Executors
from sparse8_service.process.logs import log
from sparse8_service.process.settings import MiB, Settings
from sparse8_service.registry import conversion
from sparse8_service.registry.registry import Registry
from sparse8_service.registry.store.versions import Store

# Bodies up to these sizes take a few milliseconds at most, and are handled on the event loop.
LOOP_BYTES = MiB
LOOP_JSON_BYTES = MiB // 4
# Parsing holds the interpreter, so JSON past either of these goes to a child process.
CHILD_BYTES = 4 * MiB
CHILD_CONTAINERS = 50_000


class Service:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.executors = Executors(settings.max_uploads)
        self.registry = Registry(store, settings.max_memory, self.executors)
        self.queue = Budget(settings.max_queue_bytes, "max_queue_bytes")
        self.uploads = Budget(
            settings.max_uploads * settings.max_body_bytes, "max_uploads * max_body_bytes"
        )
        self.metrics = Metrics(self.registry, self.queue)
        self._limits = formats.Limits(
            max_inflated_bytes=settings.max_inflated_bytes,
            max_features=settings.max_features,
            max_layers=settings.max_layers,
            max_json_depth=settings.max_json_depth,
        )
        self._scheduler = Scheduler(self.executors.calls, self.metrics)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Compile the kernels first, so that no request waits for the compiler."""
        if self.settings.threads:
            runtime.set_num_threads(self.settings.threads)
        log(logging.INFO, "preparing kernels", isa=runtime.cpu_path(), store=self.settings.store)
        await self.executors.calls.submit(runtime.warm_up)
        if self.settings.example and not await self.registry.leases.live(example.NAME):
            stored = await self.convert(orjson.dumps(example.STATE), "json", None)
            await self.registry.publish(example.NAME, stored)
        renewals = asyncio.create_task(self.registry.leases.keep_fresh())
        try:
            yield
        finally:
            renewals.cancel()
            self.executors.close()

    async def infer(
        self, name: str, version: int | None, body: bytes, json_length: int, claim: Claim
    ) -> tuple[Pieces, int | None]:
        """Answer a request as `encode` does. The output's bytes are added to `claim`."""
        resident = await self.registry.get(name, version)
        resident.requests += 1
        model = resident.model
        encoded = body, json_length, self.settings.max_json_depth
        if len(body) <= LOOP_BYTES and json_length <= LOOP_JSON_BYTES:
            request, x = decode(*encoded)
        elif _parses_quickly(body, json_length):
            request, x = await self.executors.codecs.submit(decode, *encoded)
        else:
            request, x = await self.executors.children.submit(run_in_child, decode, *encoded)

        plan = model.plan(x.dtype, **request.parameters)
        if x.shape[-1] != model.in_features:
            raise TensorError(
                f"inputs[0].shape is {list(x.shape)}; "
                f"its last size must be {model.in_features}, the model's in_features"
            )
        rows = x.size // model.in_features
        sent = rows * model.out_features * plan.output_dtype.itemsize
        if not request.binary_output:
            sent *= JSON_GROWTH
        held = max(sent, rows * resident.hidden_features * 4)
        if held > self.settings.max_output_bytes:
            raise LimitError(
                f"the output for {rows} rows takes {held} bytes; max_output_bytes allows at most "
                f"{self.settings.max_output_bytes:d}, so send fewer rows at a time"
            )
        claim.take(held)

        y = await self._scheduler.submit(model, x, plan, rows)
        answer = y, plan.output_pair, name, resident.version, request
        if request.binary_output or sent <= LOOP_BYTES:
            return encode(*answer)
        return await self.executors.codecs.submit(encode, *answer)

    async def convert(self, data: bytes, format: str, layers: Sequence[str] | None) -> bytes:
        """Validate an upload, and return it in the stored form."""
        job = conversion.to_stored, data, format, layers, self._limits
        # The size of any other format says little about the work that it takes.
        if format in ("json", "safetensors") and _parses_quickly(data, len(data)):
            return await self.executors.conversions.submit(*job)
        return await self.executors.conversions.submit(run_in_child, *job)

    async def export(self, name: str, version: int | None, format: str, claim: Claim) -> bytes:
        version = await self.registry.resolve(name, version)
        stored = await self.executors.conversions.submit(self.registry.read, name, version)
        claim.take(len(stored) * (JSON_GROWTH if format == "json" else 1))
        job = conversion.from_stored, stored, format, name, version, self.settings.max_output_bytes
        if format == conversion.STORED_FORMAT or (format == "json" and len(stored) <= CHILD_BYTES):
            return await self.executors.conversions.submit(*job)
        return await self.executors.conversions.submit(run_in_child, *job)


def _parses_quickly(text: bytes, length: int) -> bool:
    """A list, object or key takes far longer to build than a number."""
    marks = (text.count(mark, 0, length) for mark in b"[{:")
    return length <= CHILD_BYTES and sum(marks) <= CHILD_CONTAINERS
