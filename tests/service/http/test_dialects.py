"""What other servers' clients and proxies send."""

import gzip
import json

import numpy as np
import pytest

from sparse8.runtime import SparseLinear
from sparse8_service.example import REQUEST, STATE
from tests.formats.samples import FIXTURES
from tests.layers import assert_same, random_input, random_state
from tests.servers import running_server
from tests.service.calls import JSON_LENGTH, assert_refused, connect, output_of, request_of, upload


def test_tritons_raw_request(http, name):
    state, x = random_state(6, 8), random_input(3, 8, dtype="f4")
    upload(http, name, state)
    route, headers = f"/v2/models/{name}/infer", {JSON_LENGTH: "0"}
    response = http.post(route, content=x.tobytes(), headers=headers)
    assert JSON_LENGTH in response.headers
    assert_same(output_of(response), SparseLinear(state)(x))
    response = http.post(route, content=x.tobytes()[:-4], headers=headers)
    assert_refused(response, 400, "invalid_tensor", "92 bytes", "[-1, 8]")


@pytest.mark.parametrize("member_bytes", [1000, 2**18, 2**18 + 1])
@pytest.mark.parametrize("chunked", [False, True])
def test_gzip_in_several_members(http, name, member_bytes, chunked):
    state, x = random_state(2, 8), np.resize(random_input(99, dtype="f4"), (20_000, 8))
    upload(http, name, state)
    request = request_of(x, binary=True)
    body = request["content"]
    parts = [body[at : at + member_bytes] for at in range(0, len(body), member_bytes)]
    members = [gzip.compress(part) for part in (b"", *parts, b"")]
    response = http.post(
        f"/v2/models/{name}/infer",
        content=iter(members) if chunked else b"".join(members),
        headers=request["headers"] | {"Content-Encoding": "gzip"},
    )
    assert_same(output_of(response), SparseLinear(state)(x))


def test_a_last_member_that_is_cut_short(http):
    content = gzip.compress(json.dumps(REQUEST).encode()) + gzip.compress(b" ")[:-3]
    response = http.post(
        "/v2/models/m/infer", content=content, headers={"Content-Encoding": "gzip"}
    )
    assert_refused(response, 400, "invalid_request", "truncated")


def test_head_on_the_probes(http, name):
    http.put(f"/v2/models/{name}", json=STATE)
    for path in (
        "health/live",
        "health/ready",
        f"models/{name}/ready",
        f"models/{name}/versions/1/ready",
    ):
        response = http.head(f"/v2/{path}")
        assert (response.status_code, response.content) == (200, b"")
    assert http.head("/v2/models/absent/ready").status_code == 404


def test_behind_a_proxy_that_strips_a_prefix():
    prefix = "/v2"  # which the routes start with too
    flags = "--example", f"--root-path={prefix}", "--api-key=key"
    with (
        running_server(*flags) as server,
        connect(server) as anyone,
        connect(server, "key") as http,
    ):
        assert anyone.get("/v2/health/ready").is_success
        assert anyone.get("/v2/models").status_code == 401
        assert http.post("/v2/models/example/infer", json=REQUEST).is_success
        assert http.get("/v2/models/example").is_success
        assert anyone.get("/openapi.json").json()["servers"] == [{"url": prefix}]
        assert f"{prefix}/openapi.json" in anyone.get("/docs").text


def test_an_uploads_answer_has_the_readers_warnings(http, name):
    file = (FIXTURES / "samples/pytorch/fbgemm_state_dict.pt").read_bytes()
    (warning,) = http.put(f"/v2/models/{name}?format=pytorch", content=file).json()["warnings"]
    assert "computes exactly: input ->" in warning


@pytest.mark.parametrize("padding", [0, 1, 2, 3, 20_000, 300_000])
def test_a_large_tensor_after_json_of_any_length(http, name, padding):
    state, x = random_state(2, 8), random_input(40_000, 8, dtype="f4")
    upload(http, name, state)
    request = request_of(x, binary=True, content_type="[" * padding)
    response = http.post(f"/v2/models/{name}/infer", **request)
    assert_same(output_of(response), SparseLinear(state)(x))
