"""A small call that arrives whole takes the shortcut. No client may be able to tell."""

import socket
from http.client import parse_headers
from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.service.calls import marked, metric, request_of, upload

X = np.ones((2, 4), np.float32)


def raw(name, request, query="", **headers):
    headers |= request.get("headers", {}) | {"Content-Length": len(request["content"])}
    lines = "".join(f"{header}: {value}\r\n" for header, value in headers.items())
    return (
        f"POST /v2/models/{name}/infer{query} HTTP/1.1\r\n{lines}\r\n".encode() + request["content"]
    )


def answers(server, *requests):
    """They are sent in one write, and the last must ask to close the connection."""
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port), 60) as connection:
        connection.sendall(b"".join(requests))
        with connection.makefile("rb") as stream:
            found = []
            while status := stream.readline():
                headers = dict(parse_headers(stream))
                assert headers.pop("date")
                found.append((status, headers, stream.read(int(headers["content-length"]))))
    return found


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("x", [X, X[:0], X[:, :3]], ids=["rows", "empty", "refused"])
def test_the_answer_is_that_of_the_long_way(server, http, name, binary, x):
    upload(http, name, marked(7, channels=3))
    headers = {"Connection": "close", "X-Request-ID": "mine"}
    # A query, which a proxy may add, sends a request the long way.
    short, long = (
        answers(server, raw(name, request_of(x, binary), query, **headers)) for query in ("", "?a")
    )
    assert short == long
    (statistics,) = http.get(f"/v2/models/{name}/stats").json()["model_stats"]
    assert sum(statistics["inference_stats"][each]["count"] for each in ("success", "fail")) == 2
    assert metric(http, "sparse8_queue_bytes") == 0


def test_pipelined_requests_of_either_way_are_answered_in_order(server, http, name):
    upload(http, name, marked(7))
    queries = "", "?a", "", ""
    requests = [raw(name, request_of(X), q, **{"X-Request-ID": i}) for i, q in enumerate(queries)]
    requests.insert(3, raw("absent", request_of(X), **{"X-Request-ID": "refused"}))
    requests.append(raw(name, request_of(X), **{"X-Request-ID": 4, "Connection": "close"}))
    found = [
        (status[9:12], headers["x-request-id"]) for status, headers, _ in answers(server, *requests)
    ]
    assert found == [(b"200", id) for id in "012"] + [
        (b"404", "refused"),
        (b"200", "3"),
        (b"200", "4"),
    ]
