"""The running service: every operation that a transport offers.

An inference takes three steps, so that a transport can refuse early and decode in between:

    with service.admit() as claim:                      # add the request's bytes to it
        resident = await service.model_to_call(name, version, claim)
        answer = await service.infer(resident, Question(inputs, parameters), claim)
        ...                                             # send the answer before the claim ends
"""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import orjson

from sparse8 import __version__, formats, runtime
from sparse8.errors import ParameterError
from sparse8.spec import values
from sparse8_service import example
from sparse8_service.core import results
from sparse8_service.core.budget import Budget, Claim
from sparse8_service.core.changes import changes_between
from sparse8_service.core.inference import Inferences
from sparse8_service.core.metrics import Metrics, TimedClaim
from sparse8_service.core.portraits import Portraits
from sparse8_service.core.scheduler import Scheduler
from sparse8_service.core.signature import Interface, description_of, signature_of
from sparse8_service.core.statistics import Statistics
from sparse8_service.core.tallies import Report
from sparse8_service.core.transfers import Transfers
from sparse8_service.core.turns import Turns
from sparse8_service.errors import DamagedModelError, StoreError, UnknownModelError
from sparse8_service.process.executors import Executors
from sparse8_service.process.logs import log
from sparse8_service.process.settings import Settings
from sparse8_service.registry.registry import Registry, check_name
from sparse8_service.registry.residency import SMALL_FILE_BYTES, Resident
from sparse8_service.registry.store.versions import Published, Store
from sparse8_service.registry.summaries import ModelEntry, StoredVersion

#: Receives an upload's bytes, and adds them to the claim as they arrive.
Receiver = Callable[[Claim], Awaitable[bytes]]


class Service:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.executors = Executors(settings.max_uploads)
        self._registry = Registry(
            store, settings.max_memory, self.executors, int(settings.max_call_bytes)
        )
        self._queue = Budget(settings.max_queue_bytes, "max_queue_bytes")
        self._uploads = Budget(
            settings.max_uploads * settings.max_body_bytes, "max_uploads * max_body_bytes"
        )
        self._untrimmed_bytes = 0
        self.metrics = Metrics(self._registry, self._queue)
        self._transfers = Transfers(settings, self.executors.conversions)
        scheduler = Scheduler(self.executors.calls, self.metrics)
        self.turns = Turns()
        residency = self._registry.residency
        inferences = Inferences(settings, scheduler, self.executors.codecs, residency)
        self.infer, self.classify = inferences.run, inferences.classify
        self.portraits = Portraits(self._registry, self.executors.conversions)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Compile the kernels first, so that no request waits for the compiler."""
        if self.settings.threads:
            runtime.set_num_threads(self.settings.threads)
        log(logging.INFO, "preparing kernels", isa=runtime.cpu_path(), store=self.settings.store)
        await self.executors.calls[0].submit(runtime.warm_up)
        runtime.trim_heap()
        if self.settings.example and not await self._registry.leases.live(example.NAME):
            converted = await self._transfers.to_stored(orjson.dumps(example.STATE), "json", None)
            await self._registry.publish(example.NAME, converted.stored)
        gc.freeze()  # or each full collection would stop the loop to walk the compiler's objects
        chores = asyncio.gather(
            self._registry.leases.keep_fresh(),
            self._queue.keep_dropping_stalled(),
            self._uploads.keep_dropping_stalled(),
        )
        try:
            yield
        finally:
            chores.cancel()
            with suppress(asyncio.CancelledError):
                await chores
            self.executors.close()

    def admit(self) -> TimedClaim:
        """A request's share of `max_queue_bytes`, to hold from its first byte to its last."""
        return TimedClaim(self._queue)

    def room_to_answer(self, name: str, request_bytes: int) -> int:
        """A guess at what a large request's call will add to its claim, from the one before it."""
        loaded = self._registry.residency.versions(name).values()
        appetite = max((resident.appetite for resident in loaded), default=1.0)
        return min(int(appetite * request_bytes), self.settings.max_output_bytes)

    async def model_to_call(self, name: str, version: int | None, claim: TimedClaim) -> Resident:
        """The given version, or the highest, loaded. The claim's request counts toward it."""
        resident = await self._registry.get(name, version)
        claim.tally = self.metrics.tally_of(resident)
        return resident

    def server_metadata(self) -> results.ServerMetadata:
        return results.ServerMetadata(
            name="sparse8",
            version=__version__,
            extensions=[
                "binary_tensor_data",
                "classification",
                "model_configuration",
                "parameters",
                "statistics",
            ],
            isa=runtime.cpu_path(),
        )

    async def index(self, only_ready: bool = False) -> list[ModelEntry]:
        """Every live version in the store, as Triton lists them."""
        return [
            ModelEntry(name=entry.name, version=entry.version, state=entry.state)
            for entry in await self._registry.entries()
            if entry.state == "READY" or not only_ready
        ]

    async def entries(self, report: Report) -> list[StoredVersion]:
        """The same in more detail. The report tells which are in memory."""
        entries = await self._registry.entries()
        for entry in entries:
            entry.loaded = (entry.name, int(entry.version)) in report.model_bytes
        return entries

    async def statistics(self, name: str | None, version: int | None) -> Statistics:
        """Of one version, of every version of a name, or of every model. Nothing is loaded."""
        if name is None:
            keys = [(entry.name, int(entry.version)) for entry in await self._registry.entries()]
        else:
            await self._registry.resolve(name, version)
            versions = [version] if version else self._registry.leases.known(name)
            keys = [(name, each) for each in versions]
        return Statistics.of(await self.metrics.report(), keys)

    async def load(self, name: str, version: int | None) -> None:
        """Bring a model into memory, or raise the reason why it cannot serve."""
        await self._registry.get(name, version)

    async def metadata(self, name: str, version: int | None) -> results.ModelMetadata:
        resident = await self._registry.get(name, version)
        versions = [str(live) for live in await self._registry.leases.live(name)]
        return results.ModelMetadata(**description_of(resident), versions=versions)

    async def config(self, name: str, version: int | None) -> results.ModelConfig:
        inputs, outputs, _ = signature_of(await self._registry.get(name, version))
        return results.ModelConfig(
            name=name,
            input=[results.TensorConfig.of(tensor) for tensor in inputs],
            output=[results.TensorConfig.of(tensor) for tensor in outputs],
        )

    async def upload(
        self, name: str, format: str, layers: Sequence[str] | None, receive: Receiver
    ) -> tuple[results.Uploaded, bool]:
        """The version, and whether it is new. By then it is durable and every replica serves it."""
        check_name(name)
        values.choice(format, "format", formats.READABLE, ParameterError)
        with Claim(self._uploads) as claim:
            converted = await self._transfers.to_stored(await receive(claim), format, layers)
            uploaded, published = await self._publish(name, converted.stored, converted.warnings)
            size = len(converted.stored)
            del converted
        await self._settle(published, size)
        return uploaded, published.created

    async def promote(
        self, source: str, version: int | None, name: str
    ) -> tuple[results.Uploaded, bool]:
        """Like `upload`, with a copy of a stored version."""
        check_name(name)
        version = await self._registry.resolve(source, version)
        with Claim(self._uploads) as claim:
            read = self._registry.read_checked, source, version
            stored = (await self.executors.conversions.submit(*read))[0]
            claim.take(size := len(stored))
            uploaded, published = await self._publish(name, stored, [])
            del stored
        await self._settle(published, size)
        return uploaded, published.created

    async def _settle(self, published: Published, file_bytes: int) -> None:
        self._untrimmed_bytes += file_bytes  # many small files leave as much behind as a large one
        if self._untrimmed_bytes > SMALL_FILE_BYTES:
            self._untrimmed_bytes = 0
            await self.executors.writes.submit(runtime.trim_heap)
        if not published.only_ever:
            await self._registry.settle()

    async def _publish(
        self, name: str, stored: bytes, warnings: list[str]
    ) -> tuple[results.Uploaded, Published]:
        old = await self._newest_interface(name)
        published, resident = await self._registry.publish(name, stored)
        changes = changes_between(old, signature_of(resident)) if old else []
        description = description_of(resident)
        return results.Uploaded(**description, warnings=warnings, changes=changes), published

    async def _newest_interface(self, name: str) -> Interface | None:
        live = await self._registry.leases.refresh(name)
        if not live:
            return None
        if resident := self._registry.residency.versions(name).get(live[-1]):
            return signature_of(resident)
        # An upload may be the cure for a version that cannot be read.
        with suppress(DamagedModelError, StoreError, UnknownModelError):
            return (await self.portraits.of(name, live[-1])).interface
        return None

    async def delete(self, name: str, version: int | None) -> None:
        """Delete one version, or all. When this returns, no replica serves it."""
        await self._registry.delete(name, version)
        await self._registry.settle()

    @asynccontextmanager
    async def download(
        self, name: str, version: int | None, format: str
    ) -> AsyncIterator[tuple[bytes, Claim]]:
        """The model as a file, which counts against the uploads until the block has sent it."""
        values.choice(format, "format", formats.WRITABLE, ParameterError)
        with Claim(self._uploads) as claim:
            yield await self._export(name, version, format, claim), claim

    async def _export(self, name: str, version: int | None, format: str, claim: Claim) -> bytes:
        version = await self._registry.resolve(name, version)
        stored = await self.executors.conversions.submit(self._registry.read, name, version)
        claim.take(len(stored))
        data = await self._transfers.from_stored(stored, format, name, version)
        claim.take(max(0, len(data) - len(stored)))  # a dense form may be far larger
        return data
