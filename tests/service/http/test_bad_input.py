"""Bad input gets a 400 that names the field and the value, and the model keeps serving."""

import gzip
import json

import numpy as np
import pytest

from sparse8_service.example import REQUEST, STATE
from tests.service.calls import JSON_LENGTH, assert_refused, file_of, post, request_of, versions

MODEL = "/v2/models/steady"
ROUTE = f"{MODEL}/infer"
(TENSOR,) = REQUEST["inputs"]


@pytest.fixture(autouse=True)
def keeps_serving(http):
    http.put(MODEL, json=STATE).raise_for_status()
    yield
    assert http.post(ROUTE, json=REQUEST).json()["outputs"][0]["data"] == [159, 58, 202]
    assert versions(http, "steady") == [1]


@pytest.mark.parametrize(
    ("field", "value", "found"),
    [
        ("row_block_indices", [0, 2, 1, 4], "is 1"),
        ("row_block_indices", [0, 1, 4], "has 3"),
        ("col_block_indices", [0, 2, 0, 1], "is 2"),
        ("col_block_indices", [0, 1, 1, 1], "repeated"),
        ("col_block_indices", [0, 2**32 + 24, 0, 1], "4294967320"),
        ("weight_values", [128] * 15, "has 15"),
        ("weight_values", [256] * 16, "256"),
        ("weight_values", [1.5] * 16, "1.5"),
        ("weight_scales", [1, 1], "has 2"),
        ("weight_scales", [1e60], "1e+60"),
        ("weight_scales", [0], "is 0"),
        ("weight_scales", [-1], "is -1"),
        ("weight_scales", {"dtype": "float32", "base64": "AADAfw=="}, "nan"),
        ("weight_zero_points", [128], "128"),
        ("bias", [0], "has 1"),
        ("serialization_version", 3, "is 3"),
        ("weight_scale", [1], "unknown"),
    ],
)
def test_a_bad_state(http, field, value, found):
    assert_refused(http.put(MODEL, json=STATE | {field: value}), 400, "invalid_state", field, found)


@pytest.mark.parametrize("format", ["json", "safetensors", "qcir"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_file(http, format, kept):
    whole = file_of(STATE, format=format)
    response = http.put(f"{MODEL}?format={format}", content=whole[: int(len(whole) * kept)])
    assert_refused(response, 400, "invalid_file")


@pytest.mark.parametrize(
    ("query", "code", "word"),
    [
        ("format=pickle", "invalid_parameter", "'pickle'"),
        ("format=safetensors", "invalid_file", "looks like json"),
        ("layers=0", "invalid_request", "'layers'"),
    ],
)
def test_a_bad_query(http, query, code, word):
    assert_refused(http.put(f"{MODEL}?{query}", json=STATE), 400, code, word)


def test_a_version_in_the_query_deletes_nothing(http):
    assert_refused(http.delete(f"{MODEL}?version=2"), 400, "invalid_request", "'version'")


def test_what_belongs_elsewhere_is_refused_in_the_query(http):
    assert_refused(http.get(f"{MODEL}?version=9"), 400, "invalid_request", "/versions/N")
    response = http.post(f"{MODEL}/infer?activation=relu", json=REQUEST)
    assert_refused(response, 400, "invalid_request", "'activation'", "parameters")
    assert http.post(f"{MODEL}/infer?tenant=a", json=REQUEST).status_code == 200


@pytest.mark.parametrize("name", ["-a", ".a", "%2E%2E", "a%20b", "a%0A", "a%00", "é", "a" * 129])
def test_a_bad_name(http, name):
    assert_refused(http.put(f"/v2/models/{name}", json=STATE), 400, "invalid_request", "A-Za-z0-9")
    response = http.post(f"/v2/models/{name}/infer", json=REQUEST)
    assert_refused(response, 400, "invalid_request", "A-Za-z0-9")


@pytest.mark.parametrize("version", ["x", "-1", "1.0", "²", "9" * 19])
def test_a_bad_version(http, version):
    response = http.post(f"{MODEL}/versions/{version}/infer", json=REQUEST)
    assert_refused(response, 400, "invalid_request", "version", version)


@pytest.mark.parametrize(
    ("field", "value", "found"),
    [
        ("input_scale", 0, "is 0"),
        ("input_scale", -1.0, "is -1"),
        ("input_scale", "NaN", "'NaN'"),
        ("output_scale", 1e60, "1e+60"),
        ("output_scale", [1], "[1]"),
        ("input_zero_point", 256, "256"),
        ("input_zero_point", True, "True"),
        ("output_zero_point", -1, "-1"),
        ("output_zeropoint", 1, "output_zero_point"),
        ("activation", "tanh", "'tanh'"),
        ("dynamic", "row", "no effect"),
        ("binary_data_output", "yes", "'yes'"),
        ("self", 1, "unknown"),
    ],
)
def test_a_bad_parameter(http, field, value, found):
    request = REQUEST | {"parameters": REQUEST["parameters"] | {field: value}}
    assert_refused(http.post(ROUTE, json=request), 400, "invalid_parameter", field, found)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shape": [2, 4]}, ["shape is [2, 4]", "must be 8"]),
        ({"shape": [2, 8]}, ["data has 8", "16"]),
        ({"shape": [-1, 8]}, ["shape is -1"]),
        ({"shape": [True, 8]}, ["shape is True"]),
        ({"shape": [], "data": [1]}, ["shape is []"]),
        ({"shape": [2**31, 8]}, ["data has 8"]),
        ({"shape": [2**31, 2**31, 2**31, 0, 8], "data": []}, ["shape"]),
        ({"shape": [2**31, 0], "data": []}, ["must be 8"]),
        ({"data": [256] * 8}, ["data[0] is 256;", "0 to 255"]),
        ({"data": [0] * 7 + [1.5]}, ["data[7] is 1.5"]),
        ({"data": [0] * 7 + [True]}, ["data[7] is True"]),
        ({"data": [[0] * 7 + ["1"]]}, ["data[7] is a string"]),
        ({"data": [[1] * 4, [2] * 4]}, ["depth 0", "list of 1"]),
        ({"data": "AAAA"}, ["data is a string"]),
        ({"data": None}, ["data"]),
        ({"datatype": "INT8", "data": [128] * 8}, ["128", "-128 to 127"]),
        ({"datatype": "FP16", "data": [1e5] * 8}, ["100000", "float16"]),
        ({"datatype": "FP32", "data": [1e60] * 8}, ["1e+60", "float32"]),
        ({"datatype": "INT64"}, ["datatype is 'INT64'", "UINT8"]),
        ({"name": "x"}, ["name is 'x'", "'input'"]),
        ({"parameters": {"input_scale": 1}}, ["'input_scale' is unknown"]),
        ({"parameters": {"binary_data_size": 8}}, ["both"]),
    ],
)
def test_a_bad_tensor(http, changes, words):
    response = http.post(ROUTE, json=REQUEST | {"inputs": [TENSOR | changes]})
    assert_refused(response, 400, "invalid_tensor", *words)


@pytest.mark.parametrize(
    ("content", "code", "word"),
    [
        (b"", "invalid_request", "JSON"),
        (json.dumps(REQUEST)[:-9], "invalid_request", "JSON"),
        (b"\xff\xfe\xfd", "invalid_request", "JSON"),
        (
            json.dumps({"inputs": [TENSOR | {"data": [False] * 8}]}).encode("utf-16"),
            "invalid_tensor",
            "False",
        ),
        (b"[]", "invalid_request", "the body is []"),
        (b"{}", "invalid_tensor", "inputs is required"),
        (json.dumps({"inputs": [TENSOR] * 2}), "invalid_tensor", "given twice"),
        (json.dumps(REQUEST | {"outputs": [{"name": "y"}]}), "invalid_request", "'output'"),
    ],
)
def test_a_bad_request(http, content, code, word):
    assert_refused(http.post(ROUTE, content=content), 400, code, word)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_floats_that_are_not_finite(http, value):
    response = post(http, "steady", np.full((1, 8), value, np.float32), binary=True)
    assert_refused(response, 400, "invalid_tensor", str(value))


@pytest.mark.parametrize(("end", "extra"), [(-1, b""), (None, b"\0")])
def test_binary_data_of_the_wrong_length(http, end, extra):
    request = request_of(np.zeros((1, 8), np.float32), binary=True)
    response = http.post(
        ROUTE, content=request["content"][:end] + extra, headers=request["headers"]
    )
    assert_refused(response, 400, "invalid_tensor", "binary_data_size is 32")


@pytest.mark.parametrize("length", ["x", "-1", "9999", "9" * 5000])
def test_a_bad_header_length(http, length):
    response = http.post(ROUTE, json=REQUEST, headers={JSON_LENGTH: length})
    assert_refused(response, 400, "invalid_request", JSON_LENGTH)


@pytest.mark.parametrize(
    ("encoding", "spoil", "word"),
    [
        ("gzip", lambda data: data[:-5], "truncated"),
        ("gzip", lambda data: data + b"x", "follow"),
        ("deflate", bytes, "not valid"),
        ("br", bytes, "'br'"),
    ],
)
def test_bad_compression(http, encoding, spoil, word):
    content = spoil(gzip.compress(json.dumps(REQUEST).encode()))
    response = http.post(ROUTE, content=content, headers={"Content-Encoding": encoding})
    assert_refused(response, 400, "invalid_request", word)


def test_unknown_routes_and_methods(http):
    assert_refused(http.get("/v3/models"), 404, "unknown_route")
    response = http.post(MODEL)
    assert_refused(response, 405, "method_not_allowed")
    assert response.headers["allow"] == "GET, PUT, DELETE"
