"""Slow, absent and surplus clients, on real connections."""

import json
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import httpx
import numpy as np
import pytest

from sparse8_service.http import refused_bodies
from tests.layers import PAIRS, random_input, random_state
from tests.servers import eventually, running_server, with_patch
from tests.service.calls import connect, infer, mark_of, marked, metric, request_of, upload
from tests.service.core.holding import new_hold

# The server's clock stands still, at the number of bytes in a file.
CLOCK = """
import os
from sparse8_service.core import memory_budget
memory_budget.monotonic = lambda: os.path.getsize({!r})
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    clock = tmp_path_factory.mktemp("clock") / "clock"
    clock.touch()
    prefix = with_patch(CLOCK.format(str(clock)))
    with (
        running_server("--max-queue-bytes=8MB", prefix=prefix) as server,
        connect(server) as server.http,
    ):
        server.wait = lambda seconds: clock.write_bytes(clock.read_bytes() + bytes(seconds))
        upload(server.http, "m", marked(5))
        upload(server.http, "wide", marked(5, channels=100))
        yield server


@pytest.fixture
def begin():
    """Sends a request's head and the given part of its body, on a connection of its own."""

    def send(server, model, request, sent=None):
        address = "127.0.0.1", httpx.URL(server.url).port
        connection = connections.enter_context(socket.create_connection(address, 60))
        headers = request.get("headers", {}) | {"Content-Length": len(request["content"])}
        lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "Host: localhost"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + request["content"][:sent])
        return connection

    with ExitStack() as connections:
        yield send


def answer_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def of_megabytes(size):
    return request_of(np.zeros((int(size * 1e6) // 16, 4), np.float32), binary=True)


def until_queue_holds(server, size):
    eventually(lambda: metric(server.http, "sparse8_queue_bytes") == size)


def test_a_slow_sender_blocks_no_small_call_and_then_gives_way(own, begin):
    until_queue_holds(own, 0)
    slow = begin(own, "m", of_megabytes(10), sent=9_000_000)
    until_queue_holds(own, 9_000_000)
    assert mark_of(own.http, "m") == 5
    assert own.http.post("/v2/models/m/infer", **of_megabytes(1)).status_code == 503
    own.wait(9)
    slow.sendall(b"\0")
    until_queue_holds(own, 9_000_001)
    assert own.http.post("/v2/models/m/infer", **of_megabytes(1)).status_code == 200
    status, error = answer_on(slow)
    assert (status, error["code"]) == (503, "overloaded")
    assert "fell behind" in error["error"]


def test_a_slow_reader_gives_way(own, begin):
    until_queue_holds(own, 0)
    reader = begin(own, "wide", of_megabytes(2))  # for 50 MB
    reader.recv(1)
    assert mark_of(own.http, "m") == 5
    assert own.http.post("/v2/models/m/infer", **of_megabytes(1)).status_code == 503

    def is_answered_later():
        own.wait(9)  # again if the socket's buffer was still filling
        return own.http.post("/v2/models/m/infer", **of_megabytes(1)).is_success

    eventually(is_answered_later)
    assert len(reader.makefile("rb").read()) < 50e6


def test_a_reader_that_hangs_up_is_no_fault_of_the_servers(own, begin):
    for _ in range(10):
        until_queue_holds(own, 0)
        with begin(own, "wide", of_megabytes(0.5)) as reader:
            reader.makefile("rb").read(3_000_000)
    until_queue_holds(own, 0)
    assert metric(own.http, "sparse8_errors_total", code="internal_error") == 0


@pytest.mark.parametrize("size", [0.001, 1])
def test_a_body_that_never_starts_is_dropped(own, begin, size):
    request = of_megabytes(size)
    request["headers"]["Expect"] = "100-continue"
    silent = begin(own, "m", request, sent=0)
    assert silent.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    own.wait(61)
    status, error = answer_on(silent)
    assert (status, silent.recv(1)) == (400, b"")
    assert "after 0 bytes" in error["error"]


def test_the_headers_decide_and_count_the_answer_too(own, begin):
    infer(own.http, "wide", np.zeros((10_000, 4), np.float32), binary=True)
    until_queue_holds(own, 0)
    request = of_megabytes(0.2)  # with its output and its work, 5.5 MB of the 8
    admitted = begin(own, "wide", request, sent=1)
    until_queue_holds(own, 1)
    status, error = answer_on(begin(own, "wide", request, sent=0))
    assert (status, error["code"]) == (503, "overloaded")
    admitted.sendall(request["content"][1:])
    assert admitted.recv(12) == b"HTTP/1.1 200"


def test_refused_bodies_wait_longer_the_more_there_are(monkeypatch):
    monkeypatch.setattr(refused_bodies, "monotonic", lambda: now)
    pacing, now = refused_bodies.RefusedBodies(), 100
    pauses = [pacing.pause_for(refused_bodies.BACKLOG_BYTES) for _ in range(4)]
    assert pauses == [0, 2.25, 3.375, 3.9375]
    now += 5
    assert pacing.pause_for(1) == 0


def test_work_whose_client_has_left_is_dropped(begin):
    request = request_of(random_input(2048, 1024), binary=True)
    with (
        new_hold() as hold,
        running_server(prefix=hold.prefix) as server,
        connect(server) as http,
    ):
        upload(http, "slow", *[random_state(1024, 1024, sparsity=0, **PAIRS)] * 16)
        with hold.calls():
            running = begin(server, "slow", request)
            eventually(hold.has_a_call)
            for _ in range(10):
                begin(server, "slow", request).close()
            eventually(lambda: metric(http, "sparse8_errors_total") == 10)
        assert running.recv(12) == b"HTTP/1.1 200"
        assert metric(http, "sparse8_call_rows_sum") == 2048
        assert metric(http, "sparse8_errors_total", code="abandoned") >= 1
