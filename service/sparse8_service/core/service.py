"""The running service: every operation that a transport offers.

An inference takes several steps, so that a transport can refuse early and decode in between:

    context = service.begin()                           # add the request's bytes to its claim
    resident = await service.model_to_call(name, version, context)
    answer = await service.infer(resident, Question(inputs, parameters), context)
    ...                                                 # send the answer, or catch the error
    service.end(context, route, status, error)
"""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import orjson

from sparse8 import __version__, formats, runtime
from sparse8.errors import ParameterError, Sparse8Error, option, shown
from sparse8.spec import values
from sparse8_service import example
from sparse8_service.core import results
from sparse8_service.core.gil_queue import GilQueue
from sparse8_service.core.inference.runner import Question, Runner
from sparse8_service.core.inference.scheduler import Scheduler
from sparse8_service.core.management import rollout
from sparse8_service.core.management.converter import Converter
from sparse8_service.core.management.previews import Previews
from sparse8_service.core.memory_budget import Budget, Claim
from sparse8_service.core.monitoring.counters import Report
from sparse8_service.core.monitoring.metrics import Metrics
from sparse8_service.core.monitoring.statistics import Statistics
from sparse8_service.core.request_context import RequestContext
from sparse8_service.core.text.model_index import TextDirectory
from sparse8_service.core.text.runner import TextRunner
from sparse8_service.errors import DamagedModelError, UnknownModelError
from sparse8_service.process.executors import Executors
from sparse8_service.process.logs import log
from sparse8_service.process.settings import Settings
from sparse8_service.registry import conversion
from sparse8_service.registry.registry import Registry, check_name
from sparse8_service.registry.residency import SMALL_FILE_BYTES, Resident
from sparse8_service.registry.signature import Signature, signature_of
from sparse8_service.registry.store.versions import Published, Store
from sparse8_service.registry.summaries import ModelEntry, StoredVersion

#: Receives an upload's bytes, and adds them to the claim as they arrive.
Receiver = Callable[[Claim], Awaitable[bytes]]
_TRIM_AFTER_BYTES = 2**24


class Service:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.executors = Executors(settings.max_uploads)
        self._registry = Registry(store, settings, self.executors)
        self._queue = Budget(settings.max_queue_bytes, option("max_queue_bytes"))
        self._uploads = Budget(
            settings.max_uploads * settings.max_body_bytes,
            f"{option('max_uploads')} * {option('max_body_bytes')}",
        )
        self._untrimmed_bytes = 0
        self._converter = Converter(settings, self.executors.conversions)
        self.metrics: Metrics = Metrics(
            self._registry, self._queue, lambda: scheduler.backlog_seconds()
        )
        scheduler = Scheduler(
            self.executors.calls, settings.max_queue_seconds, self.metrics.count_batch
        )
        self._runner = Runner(settings, scheduler, self.executors.codecs, self._registry.residency)
        self.texts = TextRunner(settings, self._runner, self.metrics)
        self.text_models = TextDirectory(self._registry.entries, self.signature)
        self.classify = self._runner.classify
        self.gil_queue = GilQueue()
        self.previews = Previews(self._registry, self.executors.conversions, settings)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Compile the kernels first, so that no request waits for the compiler."""
        if self.settings.threads:
            runtime.set_num_threads(self.settings.threads)
        log(logging.INFO, "preparing kernels", isa=runtime.cpu_path(), store=self.settings.store)
        await self.executors.calls.submit(runtime.warm_up)
        runtime.trim_heap()
        if self.settings.example and not await self._registry.leases.live(example.NAME):
            converted = await self._converter.to_stored(orjson.dumps(example.STATE), "json", None)
            await self._registry.publish(example.NAME, converted.stored)
        for model in self.settings.model:
            await self._upload_at_start(*model.split("=", 1))
        gc.freeze()  # or each full collection would stop the loop to walk the compiler's objects
        chores = asyncio.gather(
            self._registry.leases.keep_fresh(),
            self._queue.keep_dropping_stalled(),
            self._uploads.keep_dropping_stalled(),
            self._keep_trimming_heap(),
        )
        try:
            yield
        finally:
            chores.cancel()
            with suppress(asyncio.CancelledError):
                await chores
            self.executors.close()
            self.texts.close()

    async def _upload_at_start(self, name: str, file: str) -> None:
        """The file always wins, since whoever starts the server has said what is to be served."""

        async def read(_: Claim) -> bytes:
            return await self.executors.conversions.submit(conversion.file_to_stored, file)

        try:
            uploaded, _ = await self.upload(name, conversion.STORED_FORMAT, None, read, force=True)
        except (Sparse8Error, OSError) as error:
            cause = error.template if isinstance(error, Sparse8Error) else error.strerror
            raise ParameterError(f"{option('model')} {shown(f'{name}={file}')}: {cause}") from None
        notes = uploaded.model_dump(include={"name", "version", "warnings", "changes"})
        level = logging.WARNING if uploaded.warnings or uploaded.changes else logging.INFO
        log(level, "model uploaded", **notes)

    async def _keep_trimming_heap(self) -> None:
        """Give the system back what a burst of large requests has left in the allocator."""
        while True:
            await asyncio.sleep(1)
            if self._queue.peak > _TRIM_AFTER_BYTES > self._queue.used * 8:
                self._queue.peak = 0
                await self.executors.codecs.submit(runtime.trim_heap)

    def begin(self) -> RequestContext:
        """Call this at a request's first byte."""
        return RequestContext(self._queue)

    def end(
        self, context: RequestContext, route: str, status: int | str, error: Sparse8Error | None
    ) -> None:
        context.claim.release()
        self.metrics.count_request(context, route, status, error)

    def room_to_answer(self, name: str, request_bytes: int) -> int:
        """A guess at what a large request's call will add to its claim, from the one before it."""
        loaded = self._registry.residency.versions(name).values()
        ratio = max((resident.room_per_request_byte for resident in loaded), default=1.0)
        return min(int(ratio * request_bytes), self.settings.max_output_bytes)

    async def model_to_call(
        self, name: str, version: int | None, context: RequestContext
    ) -> Resident:
        """The given version, or the highest, loaded. Call it once the body is in the claim."""
        context.aim_at(name, version)
        context.request_bytes = context.claim.held
        resident = await self._registry.get(name, version)
        context.counters = self.metrics.counters_of(resident)
        self._runner.refuse_early(resident.model, context)
        return resident

    def infer(
        self, resident: Resident, question: Question, context: RequestContext
    ) -> Awaitable[results.Answer]:
        for x in question.inputs.values():
            if x.dtype.hasobject and resident.model.signature.task:
                return self.texts.infer(resident, question, context)
        return self._runner.infer(resident, question, context)

    async def signature(self, name: str, version: int | None) -> Signature:
        """A version's signature, without packing it."""
        version = await self._registry.resolve(name, version)
        if resident := self._registry.residency.versions(name).get(version):
            return resident.model.signature
        return (await self.previews.of(name, version)).signature

    def server_metadata(self) -> results.ServerMetadata:
        return results.ServerMetadata(
            name="sparse8",
            version=__version__,
            extensions=[
                "binary_tensor_data",
                "classification",
                "model_configuration",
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

    async def load(self, name: str, version: int | None) -> Resident:
        """Bring a model into memory, or raise the reason why it cannot serve."""
        return await self._registry.get(name, version)

    async def metadata(self, name: str, version: int | None) -> results.ModelMetadata:
        resident = await self._registry.get(name, version)
        versions = [str(live) for live in await self._registry.leases.live(name)]
        return results.ModelMetadata.of(resident, versions=versions)

    async def config(self, name: str, version: int | None) -> results.ModelConfig:
        signature = (await self._registry.get(name, version)).model.signature
        return results.ModelConfig(
            name=name,
            input=[results.TensorConfig.of(tensor) for tensor in signature.inputs],
            output=[results.TensorConfig.of(tensor) for tensor in signature.outputs],
        )

    async def upload(
        self,
        name: str,
        format: str,
        layers: Sequence[str] | None,
        receive: Receiver,
        force: bool = False,
    ) -> tuple[results.Uploaded, bool]:
        """The version, and whether it is new. By then it is durable and every replica serves it.

        Unless forced, it is refused if the callers would get wrong answers and no error.
        """
        check_name(name)
        values.choice(format, "format", formats.READABLE, ParameterError)
        with Claim(self._uploads) as claim:
            new = await self._converter.to_stored(await receive(claim), format, layers)
            old = await self._live_signature(name)
            if old and not force:
                rollout.refuse(name, rollout.silent_changes(old, new.signature))
            uploaded, published = await self._publish(name, new.stored, old, new.warnings)
            del new
        await self._settle(published, uploaded.bytes)
        return uploaded, published.created

    async def promote(
        self, source: str, version: int | None, name: str, force: bool = False
    ) -> tuple[results.Uploaded, bool]:
        """Like `upload`, with a copy of a stored version. Unless forced, any change is refused."""
        check_name(name)
        version = await self._registry.resolve(source, version)
        with Claim(self._uploads) as claim:
            read = self._registry.read_checked, source, version
            stored, state = await self.executors.conversions.submit(*read)
            claim.take(len(stored))
            new, old = signature_of(state), await self._live_signature(name)
            del state
            if old and not force:
                rollout.refuse(name, rollout.changes_between(old, new))
            uploaded, published = await self._publish(name, stored, old, [])
            del stored
        await self._settle(published, uploaded.bytes)
        return uploaded, published.created

    async def _settle(self, published: Published, file_bytes: int) -> None:
        self._untrimmed_bytes += file_bytes  # many small files leave as much behind as a large one
        if self._untrimmed_bytes > SMALL_FILE_BYTES:
            self._untrimmed_bytes = 0
            await self.executors.writes.submit(runtime.trim_heap)
        if not published.only_ever:
            await self._registry.settle()

    async def _publish(
        self, name: str, stored: bytes, old: Signature | None, warnings: list[str]
    ) -> tuple[results.Uploaded, Published]:
        published, resident = await self._registry.publish(name, stored)
        self.text_models.note_change()
        model = resident.model
        changes = rollout.changes_between(old, model.signature) if old else []
        warnings = list(dict.fromkeys([*model.details["card"].get("warnings", ()), *warnings]))
        return results.Uploaded.of(resident, warnings=warnings, changes=changes), published

    async def _live_signature(self, name: str) -> Signature | None:
        if live := await self._registry.leases.refresh(name):
            # An upload may be the cure for a version that cannot be read.
            with suppress(DamagedModelError, UnknownModelError):
                return await self.signature(name, live[-1])
        return None

    async def delete(self, name: str, version: int | None) -> None:
        """Delete one version, or all. When this returns, no replica serves it."""
        await self._registry.delete(name, version)
        await self._registry.settle()

    @asynccontextmanager
    async def download(
        self, name: str, version: int | None, format: str
    ) -> AsyncIterator[tuple[bytes, int, Claim]]:
        """The file and its version. It counts against the uploads until the block has sent it."""
        values.choice(format, "format", formats.WRITABLE, ParameterError)
        version = await self._registry.resolve(name, version)
        with Claim(self._uploads) as claim:
            yield await self._export(name, version, format, claim), version, claim

    async def _export(self, name: str, version: int, format: str, claim: Claim) -> bytes:
        stored = await self.executors.conversions.submit(self._registry.read, name, version)
        claim.take(len(stored))
        data = await self._converter.from_stored(stored, format, name, version)
        claim.take(max(0, len(data) - len(stored)))  # a dense form may be far larger
        return data
