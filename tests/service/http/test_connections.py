"""Connections as real clients make them: pipelined, upgrading, closing, silent and many."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack, suppress
from http.client import HTTPResponse, parse_headers
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import numpy as np
import pytest

from tests.servers import eventually, running_server, with_patch
from tests.service.calls import connect, mark_of, marked, metric, request_of, upload
from tests.service.grpc.calls import dial, message_of
from tests.service.grpc.calls import request_of as grpc_request

X = np.ones((2, 4), np.float32)
FILES = 256
LIMITS = f"""
import resource
from sparse8_service.grpc import read_slots
from sparse8_service.http import connections
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}))
connections.HEADER_SECONDS = 2
read_slots._LEASE_SECONDS = 60  # so that no client counts as slow
"""


@pytest.fixture(scope="module")
def limited():
    flags = "--grpc-port=0", "--max-queue-bytes=1MB", "--max-body-bytes=20MB"
    with running_server(*flags, prefix=with_patch(LIMITS)) as server:
        with connect(server) as http:
            upload(http, "m", marked(5))
        yield server


def connection_to(server):
    url = urlsplit(server.url)
    return socket.create_connection((url.hostname, url.port), 60)


def status_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    response.read()
    return response.status


def raw(name, request, **headers):
    headers |= request.get("headers", {}) | {"Content-Length": len(request["content"])}
    lines = "".join(f"{header}: {value}\r\n" for header, value in headers.items())
    return f"POST /v2/models/{name}/infer HTTP/1.1\r\n{lines}\r\n".encode() + request["content"]


def answers(server, *requests):
    """They are sent in one write, and the last must ask to close the connection."""
    with connection_to(server) as connection:
        connection.sendall(b"".join(requests))
        with connection.makefile("rb") as stream:
            found = []
            while status := stream.readline():
                headers = dict(parse_headers(stream))
                assert headers.pop("date")
                found.append((status, headers, stream.read(int(headers["content-length"]))))
    return found


def test_pipelined_requests_are_answered_in_order(server, http, name):
    upload(http, name, marked(7))
    requests = [raw(name, request_of(X), **{"X-Request-ID": index}) for index in range(2)]
    requests.insert(1, raw("absent", request_of(X), **{"X-Request-ID": "refused"}))
    requests.append(raw(name, request_of(X), **{"X-Request-ID": 2, "Connection": "close"}))
    found = [
        (status[9:12], headers["x-request-id"]) for status, headers, _ in answers(server, *requests)
    ]
    assert found == [(b"200", "0"), (b"404", "refused"), (b"200", "1"), (b"200", "2")]


def test_curl_may_offer_http2(server, http, name):
    upload(http, name, marked(7))
    command = ["curl", "-s", "--http2", f"{server.url}/v2/models/{name}/infer"]
    done = subprocess.run([*command, "-d", request_of(X)["content"]], capture_output=True)
    assert json.loads(done.stdout)["outputs"][0]["data"] == [11, 11]


def test_an_offer_of_http2_is_ignored_on_any_request_and_in_any_pieces(server, http, name):
    """These are the headers of Java's HttpClient."""
    upload(http, name, marked(7))
    offer = {"Connection": "Upgrade, HTTP2-Settings", "HTTP2-Settings": "AAEA", "Upgrade": "h2c"}
    plain, offering = raw(name, request_of(X)), raw(name, request_of(X), **offer)
    with connection_to(server) as connection:
        for cut in 0, offering.index(b"ade: h2c"), offering.index(b"\n\r\n") + 2:
            connection.sendall(plain)
            assert status_on(connection) == 200
            connection.sendall(offering[:cut])
            http.get("/v2/health/live")  # by now the server has read that piece
            connection.sendall(offering[cut:])
            assert status_on(connection) == 200


def test_a_refusal_reaches_a_client_that_asks_to_close(limited):
    def post(size):
        request = request_of(np.zeros((size // 16, 4), np.float32), binary=True)
        url = f"{limited.url}/v2/models/m/infer"
        with pytest.raises(HTTPError) as refusal:
            urlopen(Request(url, request["content"], request["headers"]), timeout=60)
        return refusal.value.code, json.load(refusal.value)["code"]

    with connection_to(limited) as holder, connect(limited) as http:
        holder.sendall(raw("m", request_of(np.zeros((60_000, 4), np.float32), True))[:-1])
        eventually(lambda: metric(http, "sparse8_queue_bytes") > 900_000)
        assert post(16_000_000) == (503, "overloaded")
    assert post(30_000_000) == (413, "too_large")


@pytest.mark.parametrize(
    "sent", [b"", b"GET /v2 HT", raw("m", request_of(X))[:-1]], ids=["idle", "headers", "body"]
)
def test_more_connections_than_files_lock_out_no_probe(limited, sent):
    before = len(limited.events())
    with ExitStack() as connections:
        for _ in range(FILES + 50):
            with suppress(ConnectionError):
                connections.enter_context(connection_to(limited)).sendall(sent)
        with connect(limited) as http:
            eventually(lambda: any("too_many_connections" in e for e in limited.events()[before:]))
            assert http.get("/v2/health/ready").is_success
            assert mark_of(http, "m") == 5


def test_headers_have_a_time_limit_and_a_size_limit_but_an_idle_connection_stays(limited):
    with ExitStack() as stack:
        kept, silent, slow, large = (stack.enter_context(connection_to(limited)) for _ in range(4))
        for connection in kept, slow:
            connection.sendall(raw("m", request_of(X)))
            assert status_on(connection) == 200
        slow.sendall(b"GET /v2 HTTP/1.1\r\nHost: loc")
        large.sendall(b"GET /v2 HTTP/1.1\r\nX-Long: " + b"a" * 2**16 + b"\r\n\r\n")
        for connection in silent, slow, large:
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""
        kept.sendall(raw("m", request_of(X)))
        assert status_on(kept) == 200
    eventually(lambda: any("headers_too_slow" in event for event in limited.events()))


def test_a_burst_of_large_grpc_messages_takes_little_memory_and_gives_it_back(limited):
    def memory(field):
        status = Path(f"/proc/{limited.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024

    message = message_of(grpc_request("m", np.zeros((1_100_000, 4), np.float32)))
    Path(f"/proc/{limited.process.pid}/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    with ExitStack() as channels:
        rpcs = [channels.enter_context(dial(limited)) for _ in range(24)]
        calls = [rpc.start("ModelInfer", message) for rpc in rpcs]
        assert {"OK"} <= {call.code().name for call in calls} <= {"OK", "UNAVAILABLE"}
    assert memory("VmHWM") - before < len(calls) * len(message) / 2
    eventually(lambda: memory("VmRSS") - before < len(calls) * len(message) / 5)


def test_a_silent_grpc_connection_does_not_hold_up_sigterm(limited):
    """It ends the module's server, so it comes last."""
    host, port = limited.grpc.split(":")
    with socket.create_connection((host, int(port)), 60) as silent:
        assert silent.recv(1)  # the server's settings
        limited.process.terminate()
        assert limited.process.wait(15) == 0
