"""Answers that a healthy server won't give on demand come from a scripted one."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sparse8_client import Client, ClientError, ServerError, TransportError
from sparse8_client import client as client_module

BUSY = 503, {"Retry-After": "0"}, b'{"error": "the queue is full", "code": "overloaded"}'
STORED = 201, {}, b'{"version": "1"}'


class Scripted(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.key = self.headers["Authorization"]
        status, headers, body = self.server.answers.pop(0)
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def scripted():
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.url, server.bodies = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_503_is_retried_with_the_whole_body(connect, scripted):
    scripted.answers = [BUSY, BUSY, STORED]
    body = bytes(range(256)) * 10_000
    assert connect(scripted.url).upload("a", body) == {"version": "1"}
    assert scripted.bodies == [body] * 3


@pytest.mark.parametrize("retries", [0, 2])
def test_retries_are_bounded(connect, scripted, retries):
    scripted.answers = [BUSY] * 9
    with pytest.raises(ServerError, match=r"^the queue is full$"):
        connect(scripted.url, retries=retries).upload("a", b"{}")
    assert len(scripted.bodies) == retries + 1


def test_pauses_follow_retry_after_up_to_a_limit(scripted, monkeypatch):
    pauses = []
    monkeypatch.setattr(client_module.time, "sleep", pauses.append)
    scripted.answers = [(503, {"Retry-After": s}, b"") for s in ("2", "86400", "soon")] + [STORED]
    with Client(scripted.url) as client:
        client.upload("a", b"{}")
    assert pauses == [pytest.approx(2.25, abs=0.25), 10, pytest.approx(1.125, abs=0.125)]


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        ((502, {}, b"<h1>proxy</h1>"), ServerError, "502 Bad Gateway: .*proxy"),
        ((200, {}, b"<h1>hello</h1>"), ClientError, "not a sparse8 server's"),
        ((200, {"Content-Length": 99}, b"{"), TransportError, "no answer from http://127.0.0.1"),
    ],
)
def test_other_failures_are_explained_and_not_retried(connect, scripted, answer, kind, message):
    scripted.answers = [answer, STORED]
    with pytest.raises(kind, match=message):
        connect(scripted.url).upload("a", b"{}")


@pytest.mark.parametrize(("given", "sent"), [(None, "Bearer set"), ("a", "Bearer a"), ("", None)])
def test_the_key_comes_from_the_environment(connect, scripted, monkeypatch, given, sent):
    monkeypatch.setenv("SPARSE8_API_KEY", "set\n")
    scripted.answers = [STORED]
    connect(scripted.url, api_key=given).upload("a", b"{}")
    assert scripted.key == sent


def test_a_bad_key_is_not_repeated(scripted):
    with pytest.raises(ClientError, match="api_key") as refusal:
        Client(scripted.url, "secret\nkey")
    assert "secret" not in str(refusal.value)
