"""Clients that send at a fixed rate, whatever the server answers."""

import asyncio
import re
from time import perf_counter
from typing import NamedTuple

import grpc

from sparse8_service.grpc.messages import SERVICE

ANSWERED, REFUSED, LATE = "answered", "refused", "late"
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)")


class Outcome(NamedTuple):
    kind: str
    sent_at: float
    ended_at: float


class HttpCaller:
    def __init__(self, address, request):
        self._address, self._request = address, request
        self._idle = []

    async def __call__(self):
        reader, writer = self._idle.pop() if self._idle else await self._connect()
        try:
            writer.write(self._request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_LENGTH.search(head)[1]))
        except BaseException:
            writer.close()
            raise
        self._idle.append((reader, writer))
        if head[9:12] not in (b"200", b"503"):
            raise SystemExit(f"a request failed: {body[:300]}")
        return ANSWERED if head[9:12] == b"200" else REFUSED

    def _connect(self):
        return asyncio.open_connection(*self._address)

    async def aclose(self):
        for _, writer in self._idle:
            writer.close()


class GrpcCaller:
    def __init__(self, address, message):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        self._channel = grpc.aio.insecure_channel(address, options)
        self._call = self._channel.unary_unary(f"/{SERVICE}/ModelInfer")
        self._message = message
        self.deadline = None

    async def __call__(self):
        try:
            await self._call(self._message, timeout=self.deadline)
        except grpc.aio.AioRpcError as error:
            kinds = {grpc.StatusCode.UNAVAILABLE: REFUSED, grpc.StatusCode.DEADLINE_EXCEEDED: LATE}
            if error.code() not in kinds:
                raise SystemExit(f"a call failed: {error.details()}") from None
            return kinds[error.code()]
        return ANSWERED

    async def aclose(self):
        await self._channel.close()


async def at_rate(caller, rate, seconds):
    """Each call's outcome, with times from the start. A call counts from when it was due."""
    start = perf_counter()

    async def call(due):
        return Outcome(await caller(), due, perf_counter() - start)

    calls = []
    for index in range(int(rate * seconds)):
        await asyncio.sleep(start + index / rate - perf_counter())
        calls.append(asyncio.create_task(call(index / rate)))
    return await asyncio.gather(*calls)


async def best_rate(caller, seconds, clients=2):
    """Answers a second, for clients that each wait for an answer and then call again."""
    await caller()
    start = perf_counter()

    async def keep_calling():
        answers = 0
        while perf_counter() < start + seconds:
            answers += await caller() == ANSWERED
        return answers

    answers = await asyncio.gather(*(keep_calling() for _ in range(clients)))
    return sum(answers) / (perf_counter() - start)
