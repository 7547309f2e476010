"""Each setting of docs/reference/server.md, as a flag and as a variable."""

import gzip
import json

import httpx
import numpy as np
import pytest

from sparse8 import SparseLinear
from sparse8_client import Client, ServerError
from tests.release.harness import (
    ARRAYS,
    FIXTURES,
    PROGRAM,
    assert_refused,
    assert_same,
    output_of,
    recorded,
    run,
    wait_for,
)


@pytest.fixture(params=["open_by_flags", "open_by_variables"])
def keyless(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["guarded_by_flags", "guarded_by_variables"])
def guarded(request):
    return request.getfixturevalue(request.param)


def test_example(keyless):
    pairs = {"input_scale": 1, "input_zero_point": 0, "output_scale": 0.5, "output_zero_point": 128}
    answer = keyless.infer("example", np.uint8([[1, 2, 3, 4, 5, 6, 7, 8]]), **pairs)
    assert_same(output_of(answer), np.uint8([[159, 58, 202]]))
    wait_for(lambda: "/v2/models/example/infer" in keyless.printed.read_text())


def test_debug_logs_every_request(keyless):
    assert keyless.http.get("/v2", headers={"X-Request-ID": "debugged"}).status_code == 200
    wait_for(lambda: keyless.logged("debugged"))


def test_no_auth_and_allowed_hosts(keyless):
    def get(**headers):
        return keyless.http.get("/v2", headers=headers)

    assert get(Host="other.test").status_code == 200
    assert get(Host="two.test", Origin="http://two.test").status_code == 200
    assert_refused(get(Host="other.test", Origin="http://other.test"), 403, "forbidden")
    assert_refused(get(Origin="http://other.test"), 403, "forbidden")


def test_keys(guarded):
    with httpx.Client(base_url=guarded.url, timeout=120) as http:
        for path in "/v2/health/live", "/v2/health/ready", "/docs":
            assert http.get(path).status_code == 200
        assert_refused(http.get("/v2/models"), 401, "unauthorized")
        http.headers["Authorization"] = "Bearer infer-key"
        for path in "/v2", "/v2/models", "/v2/models/ffn", "/metrics":
            assert http.get(path).status_code == 200
        assert_refused(http.put("/v2/models/ffn"), 403, "forbidden")
        assert_refused(http.delete("/v2/models/ffn"), 403, "forbidden")
        assert_refused(http.get("/v2/models/ffn/weights?format=json"), 403, "forbidden")
    with Client(guarded.url, "infer-key") as client:
        assert_same(client.infer("ffn", ARRAYS["uint8"]), recorded("chain", "uint8"))
    assert guarded.http.get("/v2/models/ffn/weights?format=json").status_code == 200


def test_limits_on_a_body(guarded):
    def put(content, format="json", headers=None):
        path = f"/v2/models/large?format={format}"
        return guarded.http.put(path, content=content, headers=headers)

    state = json.loads((FIXTURES / "layer.json").read_text())
    one = SparseLinear.from_dense(np.ones((1, 1), np.int8), 1.0).to_state()
    one = {field: np.asarray(value).tolist() for field, value in one.items()}
    refusals = {
        "body": put(bytes(200_001), "safetensors"),
        "inflated": put(gzip.compress(bytes(400_000)), "safetensors", {"Content-Encoding": "gzip"}),
        "json": put(b" " * 50_001),
        "infer json": guarded.http.post("/v2/models/ffn/infer", content=b" " * 20_001),
        "json depth": put("[" * 9 + "]" * 9),
        "features": put(json.dumps(state | {"in_features": 1001})),
        "layers": put(json.dumps({"layers": [one] * 4})),
    }
    for limit, response in refusals.items():
        assert response.status_code == 413, limit
        assert_refused(response, 413, "too_large")
    assert put(json.dumps({"layers": [one] * 3})).status_code == 201


def test_limits_on_outputs(guarded):
    wide = SparseLinear.from_dense(np.ones((1000, 1), np.int8), 1.0)
    with Client(guarded.url, "all-key") as client:
        client.upload("wide", wide)
        with pytest.raises(ServerError) as caught:
            client.infer("wide", np.zeros((10_001, 1), np.float32))
    assert (caught.value.status, caught.value.code) == (413, "too_large")

    # An answer of 32 MB fits in no socket's buffer, so it is in flight until it is read.
    tensor = {"name": "input", "datatype": "FP32", "shape": [8000, 1], "data": [0] * 8000}
    body = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
    content = json.dumps(body, separators=(",", ":"))
    with guarded.http.stream("POST", "/v2/models/wide/infer", content=content) as unread:
        assert unread.status_code == 200
        refused = guarded.http.post("/v2/models/wide/infer", content=content)
        unread.read()
    wait_for(lambda: guarded.samples("sparse8_queue_bytes")[0].value == 0)
    assert_refused(refused, 503, "overloaded")
    assert int(refused.headers["Retry-After"]) >= 0


def test_a_model_past_max_memory_serves_alone(guarded):
    for model in "ffn", "FfN":
        output_of(guarded.infer(model, ARRAYS["float32"]))
    assert [each.labels["model"] for each in guarded.samples("sparse8_model_bytes")] == ["FfN"]


def test_a_store_that_is_gone(guarded_by_variables):
    server = guarded_by_variables
    moved = server.store.rename(server.store.with_name("moved"))
    server.store.touch()
    try:
        refused = server.upload("homeless", "layer.json")
    finally:
        server.store.unlink()
        moved.rename(server.store)
    assert_refused(refused, 503, "store_unavailable")
    assert int(refused.headers["Retry-After"]) >= 0


@pytest.mark.parametrize("variable", ["SPARSE8_THREADS", "SPARSE8_MAX_UPLOADS"])
def test_a_variable_with_no_visible_effect_is_still_read(variable, tmp_path):
    result = run(PROGRAM, "serve", "--port", 0, "--store", tmp_path, **{variable: "nonsense"})
    assert result.returncode in (1, 2)
    assert result.stderr.startswith("error:")
