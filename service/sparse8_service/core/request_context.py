"""What the core knows of one request, from its first byte to its last."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar

from sparse8_service.core.memory_budget import Budget, Claim
from sparse8_service.core.monitoring.counters import ModelCounters
from sparse8_service.errors import AbandonedError

T = TypeVar("T")


class RequestContext:
    """A transport gets one from `Service.begin`, and hands it to `Service.end` exactly once."""

    def __init__(self, budget: Budget) -> None:
        self.started = monotonic()
        #: Its share of `max_queue_bytes`.
        self.claim = Claim(budget)
        #: The model that it names, and whether it is to run that.
        self.model = ""
        self.version: int | None = None
        self.is_inference = False
        self.counters: ModelCounters | None = None
        #: The size of the body, once it is read.
        self.request_bytes = 0
        #: When the client stops waiting, on the monotonic clock.
        self.deadline = math.inf
        #: Returns once the client has gone. None if the transport cancels the task instead.
        self.departure: Callable[[], Awaitable[None]] | None = None

    def aim_at(self, model: str, version: int | None) -> None:
        """Call this as early as possible, so that every refusal counts as the model's failure."""
        self.model = model
        self.version = version
        self.is_inference = True

    async def unless_abandoned(self, work: asyncio.Future[T]) -> T:
        """Wait for `work`, and cancel it if the client goes first."""
        if self.departure is None:
            return await work
        watch: asyncio.Future[Any] = asyncio.ensure_future(self.departure())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise AbandonedError
            return work.result()
        finally:
            watch.cancel()
            work.cancel()
