"""The running service: every operation that a transport offers.

An inference takes three steps, so that a transport can refuse early and decode in between:

    with service.admit() as claim:                      # add the request's bytes to it
        resident = await service.model_to_call(name, version)
        answer = await service.infer(resident, inputs, parameters, claim)
        ...                                             # send the answer before the claim ends
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import orjson

from sparse8 import __version__, formats, runtime
from sparse8.errors import LimitError, ParameterError, TensorError, shown
from sparse8.spec import Array, values
from sparse8_service import example
from sparse8_service.core import results
from sparse8_service.core.budget import JSON_GROWTH, Budget, Claim
from sparse8_service.core.metrics import Metrics
from sparse8_service.core.scheduler import Scheduler
from sparse8_service.core.signature import INPUT, OUTPUT, signature_of
from sparse8_service.process.child import CHILD_BYTES, parses_quickly, run_in_child
from sparse8_service.process.executors import Executors
from sparse8_service.process.logs import log
from sparse8_service.process.settings import Settings
from sparse8_service.registry import conversion
from sparse8_service.registry.registry import Registry, check_name
from sparse8_service.registry.residency import Resident
from sparse8_service.registry.store.versions import Store
from sparse8_service.registry.summaries import ModelEntry

#: Receives an upload's bytes, and adds them to the claim as they arrive.
Receiver = Callable[[Claim], Awaitable[bytes]]


class Service:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.executors = Executors(settings.max_uploads)
        self._registry = Registry(store, settings.max_memory, self.executors)
        self._queue = Budget(settings.max_queue_bytes, "max_queue_bytes")
        self._uploads = Budget(
            settings.max_uploads * settings.max_body_bytes, "max_uploads * max_body_bytes"
        )
        self.metrics = Metrics(self._registry, self._queue)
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
        if self.settings.example and not await self._registry.leases.live(example.NAME):
            stored = await self._convert(orjson.dumps(example.STATE), "json", None)
            await self._registry.publish(example.NAME, stored)
        renewals = asyncio.create_task(self._registry.leases.keep_fresh())
        try:
            yield
        finally:
            renewals.cancel()
            self.executors.close()

    def admit(self) -> Claim:
        """A request's share of `max_queue_bytes`, to hold from its first byte to its last."""
        return Claim(self._queue)

    async def model_to_call(self, name: str, version: int | None) -> Resident:
        """The given version, or the highest, loaded. This counts as a request to it."""
        resident = await self._registry.get(name, version)
        resident.requests += 1
        return resident

    async def infer(
        self,
        resident: Resident,
        inputs: Mapping[str, Array],
        parameters: Mapping[str, Any],
        claim: Claim,
        growth: int = 1,
    ) -> results.Answer:
        """The outputs are added to `claim`, at `growth` times their size if encoding takes that."""
        model, x = resident.model, inputs.get(INPUT)
        if x is None or len(inputs) > 1:
            raise TensorError(f"the inputs are {shown(list(inputs))}; the model takes [{INPUT!r}]")
        plan = model.plan(x.dtype, **parameters)
        if not x.ndim or x.shape[-1] != model.in_features:
            raise TensorError(
                f"inputs[0].shape is {list(x.shape)}; "
                f"its last size must be {model.in_features}, the model's in_features"
            )
        rows = x.size // model.in_features
        sent = rows * model.out_features * plan.output_dtype.itemsize * growth
        held = max(sent, rows * resident.hidden_features * 4)
        if held > self.settings.max_output_bytes:
            raise LimitError(
                f"the output for {rows} rows takes {held} bytes; max_output_bytes allows at most "
                f"{self.settings.max_output_bytes:d}, so send fewer rows at a time"
            )
        claim.take(held)

        y = await self._scheduler.submit(model, x, plan, rows)
        pairs = {OUTPUT: plan.output_pair} if plan.output_pair else {}
        return results.Answer(resident.name, resident.version, {OUTPUT: y}, pairs)

    def server_metadata(self) -> results.ServerMetadata:
        return results.ServerMetadata(
            name="sparse8",
            version=__version__,
            extensions=["binary_tensor_data", "model_configuration", "parameters"],
            isa=runtime.cpu_path(),
        )

    async def entries(self, only_ready: bool = False) -> list[ModelEntry]:
        """Every live version in the store."""
        entries = await self._registry.entries()
        return [entry for entry in entries if entry.state == "READY" or not only_ready]

    async def load(self, name: str, version: int | None) -> None:
        """Bring a model into memory, or raise the reason why it cannot serve."""
        await self._registry.get(name, version)

    async def metadata(self, name: str, version: int | None) -> results.ModelMetadata:
        resident = await self._registry.get(name, version)
        inputs, outputs = signature_of(resident)
        return results.ModelMetadata(
            name=name,
            version=str(resident.version),
            versions=[str(live) for live in await self._registry.leases.live(name)],
            inputs=inputs,
            outputs=outputs,
            layers=resident.layers,
        )

    async def config(self, name: str, version: int | None) -> results.ModelConfig:
        inputs, outputs = signature_of(await self._registry.get(name, version))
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
            stored = await self._convert(await receive(claim), format, layers)
            published, summaries = await self._registry.publish(name, stored)
            del stored
        if not published.only_ever:
            await self._registry.settle()
        uploaded = results.Uploaded(name=name, version=str(published.version), layers=summaries)
        return uploaded, published.created

    async def delete(self, name: str, version: int | None) -> None:
        """Delete one version, or all. When this returns, no replica serves it."""
        await self._registry.delete(name, version)
        await self._registry.settle()

    @asynccontextmanager
    async def download(self, name: str, version: int | None, format: str) -> AsyncIterator[bytes]:
        """The model as a file, which counts against the uploads until the block has sent it."""
        values.choice(format, "format", formats.WRITABLE, ParameterError)
        with Claim(self._uploads) as claim:
            yield await self._export(name, version, format, claim)

    async def _convert(self, data: bytes, format: str, layers: Sequence[str] | None) -> bytes:
        """Validate an upload, and return it in the stored form."""
        job = conversion.to_stored, data, format, layers, self._limits
        # The size of any other format says little about the work that it takes.
        if format in ("json", "safetensors") and parses_quickly(data, len(data)):
            return await self.executors.conversions.submit(*job)
        return await self.executors.conversions.submit(run_in_child, *job)

    async def _export(self, name: str, version: int | None, format: str, claim: Claim) -> bytes:
        version = await self._registry.resolve(name, version)
        stored = await self.executors.conversions.submit(self._registry.read, name, version)
        claim.take(len(stored) * (JSON_GROWTH if format == "json" else 1))
        job = conversion.from_stored, stored, format, name, version, self.settings.max_output_bytes
        if format == conversion.STORED_FORMAT or (format == "json" and len(stored) <= CHILD_BYTES):
            return await self.executors.conversions.submit(*job)
        return await self.executors.conversions.submit(run_in_child, *job)
