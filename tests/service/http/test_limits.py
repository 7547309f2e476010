import gzip

import numpy as np
import pytest

from tests.layers import random_state
from tests.servers import running_server
from tests.service.calls import assert_refused, connect, mark_of, marked, metric, post, upload

LIMITS = {
    "SPARSE8_MAX_BODY_BYTES": "200kB",
    "SPARSE8_MAX_INFLATED_BYTES": "300kB",
    "SPARSE8_MAX_JSON_BYTES": "50kB",
    "SPARSE8_MAX_INFER_JSON_BYTES": "40kB",
    "SPARSE8_MAX_OUTPUT_BYTES": "100kB",
    "SPARSE8_MAX_QUEUE_BYTES": "1kB",
    "SPARSE8_MAX_FEATURES": "5000",
    "SPARSE8_MAX_LAYERS": "5",
    "SPARSE8_MAX_JSON_DEPTH": "8",
    "SPARSE8_MAX_MEMORY": "1MB",
}


@pytest.fixture(scope="module")
def http():
    with running_server(env=LIMITS) as server, connect(server) as client:
        upload(client, "m", marked(1, channels=1000)).raise_for_status()
        yield client
        assert metric(client, "sparse8_queue_bytes") == 0


@pytest.mark.parametrize("sent_as", [bytes, lambda body: iter([body])], ids=["whole", "chunked"])
@pytest.mark.parametrize(
    ("method", "path", "size", "setting"),
    [
        ("PUT", "/v2/models/m?format=safetensors", 200_001, "max_body_bytes allows at most 200000"),
        ("PUT", "/v2/models/m", 50_001, "max_json_bytes"),
        ("POST", "/v2/models/m/infer", 40_001, "max_infer_json_bytes"),
        ("POST", "/v2/repository/index", 50_001, "max_json_bytes"),
    ],
)
def test_a_body_as_sent(http, sent_as, method, path, size, setting):
    response = http.request(method, path, content=sent_as(b" " * size))
    assert_refused(response, 413, "too_large", setting)
    assert http.request(method, path, content=sent_as(b" " * (size - 1))).status_code == 400


@pytest.mark.parametrize(
    ("format", "setting"), [("json", "max_json_bytes"), ("safetensors", "max_inflated_bytes")]
)
def test_a_body_as_inflated(http, format, setting):
    content, headers = gzip.compress(bytes(20_000_000)), {"Content-Encoding": "gzip"}
    response = http.put(f"/v2/models/m?format={format}", content=content, headers=headers)
    assert_refused(response, 413, "too_large", setting)


def test_the_json_of_a_binary_request(http):
    response = post(http, "m", np.zeros(4, np.float32), True, content_type="x" * 40_000)
    assert_refused(response, 413, "too_large", "max_infer_json_bytes")


def test_features_layers_and_nesting(http):
    assert_refused(upload(http, "m", marked(1, 5001)), 413, "too_large", "max_features")
    assert_refused(upload(http, "m", *[marked(1, 4)] * 6), 413, "too_large", "max_layers")
    for method, path in (("PUT", "/v2/models/m"), ("POST", "/v2/models/m/infer")):
        response = http.request(method, path, content="[" * 9 + "]" * 9)
        assert_refused(response, 413, "too_large", "max_json_depth")


def test_a_tiny_file_cannot_stand_for_a_huge_model(http):
    empty = marked(0, channels=0) | {"bias": None, "out_features": 5000, "in_features": 5000}
    empty |= {"out_features_block_size": 50, "row_block_indices": [0] * 101}
    assert_refused(upload(http, "empty", *[empty] * 5), 413, "too_large", "four times max_features")
    assert upload(http, "empty", empty).status_code == 201
    response = http.get("/v2/models/empty/weights?format=qcir")
    assert_refused(response, 413, "too_large", "max_output_bytes")


def test_the_output_that_a_request_asks_for(http):
    x = np.zeros((26, 4), np.float32)
    # It is also larger than the whole queue, which admits a lone request.
    assert post(http, "m", x[:25], binary=True).status_code == 200
    assert_refused(post(http, "m", x, binary=True), 413, "too_large", "max_output_bytes")


def test_the_tensor_between_two_layers_counts_as_output(http):
    upload(http, "hourglass", marked(1, channels=1000), random_state(1, 1000))
    response = post(http, "hourglass", np.zeros((26, 4), np.float32), binary=True)
    assert_refused(response, 413, "too_large", "max_output_bytes")


def test_the_least_recently_used_leave_memory_and_load_again(http):
    each = upload(http, "lru0", marked(0, channels=5000)).json()["layers"][0]["bytes"]
    for mark in range(1, 1_000_000 // each + 2):
        upload(http, f"lru{mark}", marked(mark, channels=5000))
        assert mark_of(http, "lru0") == 0
        assert metric(http, "sparse8_model_bytes") <= 1_000_000
        assert metric(http, "sparse8_model_requests_total", model="lru0") == mark
    assert metric(http, "sparse8_model_bytes", model="lru1") == 0
    assert mark_of(http, "lru1") == 1
