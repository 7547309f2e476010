"""What uvicorn's connections lack: a time limit on headers, a bound on their number, and h2c.

Only callbacks of asyncio and httptools are extended, and uvicorn's `on_response_complete`.
Requests and responses stay uvicorn's.
"""

import asyncio
import logging
import math
import re
from collections import Counter, OrderedDict
from functools import partial
from time import monotonic
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sparse8_service.process.logs import log

#: For a request's headers, from the first byte; for a connection's first request, from its opening.
HEADER_SECONDS = 30.0
MAX_HEADER_BYTES = 2**16
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_UPGRADE_HEADER = re.compile(rb"\nupgrade:[^\n]*", re.IGNORECASE)


class Connections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: set[Connection] = set()
        #: Those that wait for their clients, the longest silent first.
        self.waiting: OrderedDict[Connection, None] = OrderedDict()
        self._closed: Counter[str] = Counter()
        #: For uvicorn's `http` option.
        self.protocol: Any = partial(Connection, self)

    def add(self, connection: "Connection") -> None:
        """Past the limit, the quietest connection gives way, so that probes still get through."""
        self._open.add(connection)
        self.waiting[connection] = None
        if len(self._open) > self._limit:
            self.close(next(iter(self.waiting)), "too_many_connections")

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self.waiting.pop(connection, None)

    def close(self, connection: "Connection", cause: str) -> None:
        self._closed[cause] += 1
        self.remove(connection)
        connection.transport.abort()

    async def keep_closing_late(self) -> None:
        """One timer and one log line for all."""
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for connection in [each for each in self.waiting if each.headers_due < now]:
                self.close(connection, "headers_too_slow")
            if self._closed:
                log(logging.WARNING, "connections closed", limit=self._limit, **self._closed)
                self._closed.clear()


class Connection(HttpToolsProtocol):
    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all = connections
        self.headers_due = monotonic() + HEADER_SECONDS
        self._is_between_requests = True
        self._partial_headers = bytearray()
        #: Requests that have wholly arrived, less responses that are complete.
        self._unanswered = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._all.remove(self)

    def data_received(self, data: bytes) -> None:
        if self in self._all.waiting:
            self._all.waiting.move_to_end(self)
        # What does not start as a method does is for the parser to judge at once.
        if self._is_between_requests and (self._partial_headers or data[:1].isupper()):
            data = self._without_upgrade(data)
        if data:
            super().data_received(data)

    def _without_upgrade(self, data: bytes) -> bytes:
        """Nothing until the headers are whole.

        Java and `curl --http2` offer `Upgrade: h2c`, which a server may ignore (RFC 9110, 7.8).
        httptools would take the body that follows for the other protocol, and drop it.
        """
        seen = len(self._partial_headers)
        if seen:
            self._partial_headers += data
        end = _END_OF_HEADERS.search(self._partial_headers or data, max(0, seen - 2))
        if (end.start() if end else seen + len(data)) > MAX_HEADER_BYTES:
            self._all.close(self, "headers_too_large")
            return b""
        if end is None:
            if not seen:
                self._partial_headers += data
                self._start_header_clock()
            return b""
        if seen:
            data, self._partial_headers = bytes(self._partial_headers), bytearray()
        if _UPGRADE_HEADER.search(data, 0, end.start()):
            return _UPGRADE_HEADER.sub(b"", data[: end.start()]) + data[end.start() :]
        return data

    def _start_header_clock(self) -> None:
        self.headers_due = min(self.headers_due, monotonic() + HEADER_SECONDS)

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        self._start_header_clock()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self.headers_due = math.inf
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        self._unanswered += 1
        if self._unanswered > 0:
            self._all.waiting.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        if self._unanswered <= 0 and not self.transport.is_closing():
            self._all.waiting[self] = None
        super().on_response_complete()
