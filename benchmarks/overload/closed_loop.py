"""Impatient clients: each sends a whole request, reads the answer, and at once sends again."""

import re
import selectors
import socket
import time
from collections import Counter

_SCRAP = memoryview(bytearray(2**20))
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)")


def on_the_wire(method, path, content=b"", headers=None):
    fields = {"Host": "localhost", "Content-Length": len(content)} | (headers or {})
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + content


class _Client:
    def __init__(self, address, request, selector):
        self.socket = socket.create_connection(address)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self._request, self._selector = memoryview(request), selector
        self._waits_for = selectors.EVENT_WRITE
        selector.register(self.socket, self._waits_for, self)
        self._unsent, self._head, self._unread = self._request, b"", None

    def step(self):
        """Returns the status of an answer that this step has finished reading."""
        if self._unsent:
            return self._send()
        size = self.socket.recv_into(_SCRAP)
        if not size:
            raise ConnectionError("the server closed a connection")
        if self._unread is None:
            self._head += _SCRAP[:size]
            if (end := self._head.find(b"\r\n\r\n")) < 0:
                return None
            self._unread = end + 4 + int(_LENGTH.search(self._head, 0, end)[1])
            size = len(self._head)
        self._unread -= size
        if self._unread:
            return None
        status = int(self._head[9:12])
        self._unsent, self._head, self._unread = self._request, b"", None
        self._send()
        return status

    def _send(self):
        self._unsent = self._unsent[self.socket.send(self._unsent) :]
        wanted = selectors.EVENT_WRITE if self._unsent else selectors.EVENT_READ
        if wanted != self._waits_for:
            self._waits_for = wanted
            self._selector.modify(self.socket, wanted, self)


def rates(address, requests, warm_seconds, seconds):
    """Answers a second, by status, with one client for each request."""
    statuses = Counter()
    with selectors.DefaultSelector() as selector:
        clients = [_Client(address, request, selector) for request in requests]
        start = time.perf_counter() + warm_seconds
        while (now := time.perf_counter()) < start + seconds:
            for key, _ in selector.select(0.01):
                if (status := key.data.step()) and now >= start:
                    statuses[status] += 1 / seconds
        for client in clients:
            client.socket.close()
    return statuses


def slowest_probe(address, is_done):
    """In seconds. Each probe has a new connection, as Kubernetes' has."""
    slowest, request = 0, on_the_wire("GET", "/v2/health/ready")
    while not is_done():
        started = time.perf_counter()
        with socket.create_connection(address) as connection:
            connection.sendall(request)
            if not connection.recv(4096).startswith(b"HTTP/1.1 200"):
                raise SystemExit("a probe failed")
        slowest = max(slowest, time.perf_counter() - started)
        time.sleep(0.02)
    return slowest
