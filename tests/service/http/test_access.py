import socket
from contextlib import nullcontext

import httpx
import pytest

from sparse8_service.errors import ForbiddenError
from sparse8_service.example import REQUEST, STATE
from sparse8_service.http.access import Access
from sparse8_service.http.page.sign_in import cookie_of
from sparse8_service.process.settings import Settings
from tests.servers import running_server
from tests.service.calls import assert_refused, connect

API_KEY, INFER_KEY = "key-that-manages", "key-that-infers"
MODEL = "/v2/models/example"
READING = [
    ("POST", f"{MODEL}/infer"),
    ("POST", f"{MODEL}/versions/1/infer"),
    ("POST", "/v2/repository/index"),
    *(("GET", path) for path in (MODEL, f"{MODEL}/ready", f"{MODEL}/config")),
    *(
        ("GET", path)
        for path in ("/v2", "/v2/models", "/v2/models/stats", f"{MODEL}/stats", "/metrics")
    ),
]
MANAGING = [
    ("PUT", MODEL),
    ("POST", f"{MODEL}/promote?to=other"),
    ("DELETE", MODEL),
    ("DELETE", f"{MODEL}/versions/1"),
    ("GET", f"{MODEL}/weights"),
    ("GET", f"{MODEL}/%77eights"),
    ("GET", f"{MODEL}/versions/1/weights"),
]


@pytest.fixture(scope="module")
def keyed():
    env = {"SPARSE8_INFER_KEY": f"{INFER_KEY}\n"}
    with running_server("--example", "--api-key", API_KEY, "--log-level=debug", env=env) as server:
        yield server
        assert "key-that" not in server.output()


@pytest.mark.parametrize("key", [None, "key-that-is-wrong", API_KEY[:-1]])
def test_every_route_needs_a_key(keyed, key):
    with connect(keyed, key) as http:
        for method, path in READING + MANAGING:
            response = http.request(method, path)
            assert_refused(response, 401, "unauthorized")
            assert response.headers["www-authenticate"] == "Bearer"


def test_probes_and_docs_need_none(keyed):
    with connect(keyed) as http:
        assert http.get("/v2/health/live").json() == {"live": True}
        assert http.get("/v2/health/ready").json() == {"ready": True}
        assert http.get("/docs").is_success
        assert http.get("/openapi.json").is_success


def test_the_inference_key_cannot_manage(keyed):
    with connect(keyed, INFER_KEY) as http:
        for method, path in MANAGING:
            assert_refused(http.request(method, path, json=STATE), 403, "forbidden")
        for method, path in READING:
            assert http.request(method, path, json=REQUEST).status_code == 200


def test_the_api_key_allows_everything_from_anywhere(keyed):
    with connect(keyed, API_KEY) as http:
        http.headers.update({"Origin": "https://app.example", "Host": "models.example"})
        assert http.put("/v2/models/other", json=STATE).status_code == 201
        assert http.post("/v2/models/other/infer", json=REQUEST).status_code == 200
        assert http.get("/v2/models/other/weights").json() == STATE
        assert http.delete("/v2/models/other").status_code == 204


@pytest.mark.parametrize(
    ("key", "status"), [("none", b"401"), (INFER_KEY, b"403"), (API_KEY, b"413")]
)
def test_a_refusal_does_not_wait_for_the_body(keyed, key, status):
    head = f"PUT {MODEL} HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {2**40}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(keyed.url).port), 30) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).split()[1] == status


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000", "Host": "localhost:8000"},
        {"Origin": "http://page.example:8000", "Host": "page.example:8000"},
        {"Host": "page.example:8000"},
        {"Host": "localhost.page.example"},
        {"Host": "[bad"},
    ],
)
def test_with_no_key_a_foreign_page_is_refused(http, headers):
    for method, path in READING + MANAGING:
        assert_refused(http.request(method, path, headers=headers), 403, "forbidden")
    assert http.get("/v2/health/live", headers=headers).is_success


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1:8000", "[::1]:8000"])
def test_with_no_key_our_own_page_is_served(http, host):
    assert http.get("/v2", headers={"Host": host, "Origin": f"http://{host}"}).is_success


def test_no_auth_serves_any_host_name_but_only_listed_pages():
    def status(host, page=False):
        origin = {"Origin": f"https://{host}"} if page else {}
        return http.get("/v2", headers={"Host": host} | origin).status_code

    with running_server("--no-auth", "--allowed-hosts", "a.example, b.example") as server:
        http = connect(server)
        assert status("page.example") == 200
        assert status("page.example", page=True) == 403
        assert status("b.example", page=True) == 200


@pytest.mark.parametrize(
    ("origin", "site", "is_allowed"),
    [
        ("http://localhost:8080", "same-origin", True),
        ("http://localhost:8080", "same-site", False),
        ("http://localhost:8080", "", False),
        ("https://foreign.example", "same-origin", False),
        ("http://proxy.example:8080", "", True),
        ("http://proxy.example:9090", "", False),
    ],
)
def test_pages_behind_a_proxy_that_replaces_the_host(origin, site, is_allowed):
    access = Access(Settings(allowed_hosts="proxy.example:8080"))
    headers = {b"host": b"127.0.0.1:8000", b"origin": origin.encode()}
    with nullcontext() if is_allowed else pytest.raises(ForbiddenError):
        access.check(headers | {b"sec-fetch-site": site.encode()})


def test_the_page_takes_either_key_and_its_cookie_opens_nothing_else(keyed):
    with connect(keyed, INFER_KEY) as http:
        page = http.get("/").text
        assert "Bearer $SPARSE8_API_KEY" in page
        assert "key-that" not in page
    with connect(keyed) as http:
        forged = {"Cookie": f"{cookie_of(API_KEY)[0]}={API_KEY}"}
        for locked in (
            http.get("/"),
            http.get("/", headers=forged),
            http.post("/", data={"key": "a"}),
        ):
            assert locked.status_code == 401
            assert "example" not in locked.text
        signed_in = http.post("/?model=example", data={"key": API_KEY}, follow_redirects=True)
        assert "/v2/models/example/infer" in signed_in.text
        assert signed_in.url.query == b"model=example"
        assert "key-that" not in str(dict(http.cookies))
        assert_refused(http.get(MODEL), 401, "unauthorized")
