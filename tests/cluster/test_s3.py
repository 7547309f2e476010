"""The store on a real S3 server, behind a proxy that answers chosen requests with S3's errors."""

import http.client
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from sparse8_service.errors import StoreError
from sparse8_service.registry.store import open_store
from sparse8_service.registry.store.s3 import CONFLICT_WAITS
from tests.cluster.clusters import SECRETS, SERVICES
from tests.servers import running_server
from tests.service.calls import assert_refused, connect, marked, upload

AWS = {
    name: value
    for name, value in (SERVICES["replica-1"]["environment"] | SECRETS).items()
    if name.startswith("AWS_")
}
CONFLICT = 409, "ConditionalRequestConflict"


class Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path))
        if fault := self.server.take_fault(self.command, self.path):
            status, code = fault
            content = f"<Error><Code>{code}</Code><Message>As asked</Message></Error>".encode()
            headers = [("Content-Length", len(content))]
        else:
            s3 = http.client.HTTPConnection(urlsplit(AWS["AWS_ENDPOINT_URL"]).netloc)
            s3.request(self.command, self.path, body, dict(self.headers))
            answer = s3.getresponse()
            status, headers, content = answer.status, answer.getheaders(), answer.read()
            s3.close()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.seen, self._faults = [], []

    def fail(self, method, ending, fault, times=1000):
        self._faults = [(method, ending, fault)] * times

    def take_fault(self, method, path):
        if self._faults and self._faults[0][0] == method and path.endswith(self._faults[0][1]):
            return self._faults.pop()[2]


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy() as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        for name, value in AWS.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy
        proxy.shutdown()


@pytest.fixture
def store(proxy):
    return open_store(f"s3://models/{uuid.uuid4().hex}")


def test_a_conflict_in_a_delete_is_retried_and_the_number_is_not_used_again(proxy, store):
    store.publish("m", b"first")
    proxy.fail("PUT", ".deleted", CONFLICT, times=2)
    assert store.delete("m", 1)
    assert store.publish("m", b"second").version == 2


def test_a_lasting_conflict_fails_a_delete_and_keeps_the_version(proxy, store):
    store.publish("m", b"first")
    proxy.fail("PUT", ".deleted", CONFLICT)
    with pytest.raises(StoreError, match="ConditionalRequestConflict"):
        store.delete("m", 1)
    assert (store.listing("m").live, store.read("m", 1)) == ([1], b"first")


def test_a_conflict_in_an_upload_is_retried_on_the_same_number(proxy, store):
    proxy.fail("PUT", ".safetensors", CONFLICT, times=2)
    assert store.publish("m", b"first").version == 1


def test_a_lasting_conflict_ends_an_upload(proxy, store):
    proxy.fail("PUT", ".safetensors", CONFLICT)
    with pytest.raises(StoreError, match="ConditionalRequestConflict"):
        store.publish("m", b"first")
    tries = [path for method, path in proxy.seen if method == "PUT" and "safetensors" in path]
    assert len(tries) == len(CONFLICT_WAITS)


def test_racing_uploads_each_get_a_number(store):
    files = [b"%d" % number for number in range(8)]
    with ThreadPoolExecutor(len(files)) as pool:
        versions = list(pool.map(lambda data: store.publish("m", data).version, files))
    assert [store.read("m", version) for version in versions] == files


def test_deletes_leave_one_tombstone_and_need_no_bulk_call(proxy, store):
    proxy.fail("POST", "", (501, "NotImplemented"))
    for data in b"1", b"2", b"3":
        store.publish("m", data)
    assert store.delete("m", None)
    listing = store.listing("m")
    assert (listing.stored, listing.deleted) == (set(), {3})


@pytest.mark.parametrize(
    ("method", "act"),
    [
        ("GET", lambda store: store.catalog()),
        ("GET", lambda store: store.read("m", 1)),
        ("PUT", lambda store: store.publish("m", b"second")),
        ("DELETE", lambda store: store.delete("m", 1)),
    ],
    ids=["list", "read", "upload", "delete"],
)
@pytest.mark.parametrize("fault", [(403, "AccessDenied"), (404, "NoSuchBucket"), (503, "SlowDown")])
def test_an_error_keeps_its_cause(proxy, store, method, act, fault):
    store.publish("m", b"first")
    proxy.fail(method, "", fault)
    with pytest.raises(StoreError, match=f"{fault[1]}: As asked"):
        act(store)


@pytest.mark.parametrize(
    ("bucket", "secret", "cause"),
    [
        ("absent", AWS["AWS_SECRET_ACCESS_KEY"], "NoSuchBucket"),
        ("models", "wrong", "SignatureDoesNotMatch"),
    ],
)
def test_the_servers_own_refusal_reaches_the_user(s3, bucket, secret, cause):
    env = AWS | {"AWS_SECRET_ACCESS_KEY": secret}
    with running_server("--store", f"s3://{bucket}", env=env) as server, connect(server) as http:
        for response in upload(http, "m", marked(1)), http.get("/v2/models"):
            assert_refused(response, 503, "store_unavailable", cause)
