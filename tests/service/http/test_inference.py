import gzip
import json
import zlib

import numpy as np
import pytest

import sparse8
from tests import reference
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.service.calls import JSON_LENGTH, infer, output_of, post, request_of, upload

STATE = random_state(37, 22, zero_points=True)
INPUT_PAIR = {"input_scale": 0.02, "input_zero_point": 120}
ROUTE = "/v2/models/plain/infer"
in_both_forms = pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])


@pytest.fixture(scope="module", autouse=True)
def plain(http):
    upload(http, "plain", STATE, format="json").raise_for_status()


@in_both_forms
@pytest.mark.parametrize(
    ("dtype", "parameters"),
    [
        ("u1", PAIRS),
        ("u1", PAIRS | {"activation": "relu"}),
        ("i1", PAIRS | {"output_datatype": "INT8", "output_zero_point": -3}),
        ("u1", INPUT_PAIR),
        ("u1", INPUT_PAIR | {"output_datatype": "INT32"}),
        ("f2", {}),
        ("f4", {"dynamic": "row", "reduce_range": True}),
        ("f8", PAIRS),
    ],
)
def test_every_datatype_equals_the_reference(http, binary, dtype, parameters):
    x = random_input(5, 22, dtype=dtype)
    y = infer(http, "plain", x, binary, **parameters)
    assert_same(y, reference.call(STATE, x, **parameters))


@in_both_forms
@pytest.mark.parametrize("shape", [(22,), (0, 22), (2, 0, 22), (2, 3, 22), (8000, 22)])
def test_any_rank_and_row_count(http, binary, shape):
    x = random_input(*shape)
    assert_same(infer(http, "plain", x, binary, **PAIRS), reference.call(STATE, x, **PAIRS))


@pytest.mark.parametrize("rows", [4000, 12_000], ids=["in a thread", "in a child process"])
def test_large_json(http, rows):
    x = random_input(rows, 22, dtype="f4")
    assert_same(infer(http, "plain", x), reference.call(STATE, x))


def test_the_response_names_its_model_and_carries_the_pair(http):
    request = json.loads(request_of(random_input(1, 22), **PAIRS)["content"])
    response = http.post(ROUTE, json=request | {"id": 'a"}]}\n', "model_name": "plain"}).json()
    (output,) = response.pop("outputs")
    assert response == {"id": 'a"}]}\n', "model_name": "plain", "model_version": "1"}
    assert output["parameters"] == {"scale": float(np.float32(0.9)), "zero_point": 131}


def test_a_call_overrides_the_layers_defaults(http, name):
    state = random_state(9, 8, activation="relu", **PAIRS)
    upload(http, name, state)
    x = random_input(4, 8)
    assert_same(infer(http, name, x), reference.call(state, x))
    given = {"activation": "none", "output_scale": 0.3, "output_zero_point": 99}
    assert_same(infer(http, name, x, **given), reference.call(state, x, **given))


def test_a_chain_runs_in_one_request(http, name):
    first, second = random_state(12, 8, **PAIRS), random_state(5, 12, seed=1)
    upload(http, name, first, second, format="json")
    x = random_input(3, 8)
    model = sparse8.Model(map(sparse8.SparseLinear.from_state, (first, second)))
    assert_same(infer(http, name, x), model(x))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it(http, encoding):
    x = random_input(2, 3, 22)
    tensor = {"name": "input", "datatype": "UINT8", "shape": [2.0, 3, 22], "data": (x / 1).tolist()}
    request = {"inputs": [tensor], "parameters": PAIRS | {"input_zero_point": 120.0}}
    content = json.dumps(request, indent=1).replace("\n", "\r\n").encode(encoding)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = http.post(ROUTE, content=content, headers=headers)
    assert_same(output_of(response), reference.call(STATE, x, **PAIRS))


def test_the_protocols_own_parameters_are_accepted(http):
    x = random_input(1, 22)
    extra = {"priority": 1, "timeout": 5, "sequence_id": "s", "sequence_start": True}
    extra |= {"sequence_end": False, "content_type": "np"}
    assert_same(infer(http, "plain", x, **PAIRS, **extra), reference.call(STATE, x, **PAIRS))


@pytest.mark.parametrize("binary_data", [False, True])
def test_an_output_overrides_binary_data_output(http, binary_data):
    content = request_of(random_input(22), binary_data_output=not binary_data, **PAIRS)["content"]
    outputs = [{"name": "output", "parameters": {"binary_data": binary_data}}]
    response = http.post(ROUTE, json=json.loads(content) | {"outputs": outputs})
    assert output_of(response).shape == (37,)
    assert (JSON_LENGTH in response.headers) == binary_data


@pytest.mark.parametrize("padding", range(4))
def test_binary_floats_at_any_alignment(http, padding):
    x = random_input(3, 22, dtype="f4")
    assert_same(infer(http, "plain", x, True, content_type="x" * padding), reference.call(STATE, x))


@in_both_forms
@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip), ("deflate", zlib)])
def test_compression_both_ways(http, binary, encoding, compress):
    x = np.tile(random_input(2, 22), (20_000, 1))
    request = request_of(x, binary, **PAIRS)
    headers = {"Content-Encoding": encoding, "Accept-Encoding": encoding}
    content = compress.compress(request["content"], 1)
    response = http.post(ROUTE, content=content, headers=request.get("headers", {}) | headers)
    assert response.headers["content-encoding"] == encoding
    assert_same(output_of(response), reference.call(STATE, x, **PAIRS))


def test_a_list_of_encodings_gets_none(http):
    response = post(http, "plain", random_input(1, 22), **PAIRS)
    assert "," in response.request.headers["accept-encoding"]
    assert "content-encoding" not in response.headers


def test_a_chunked_body(http):
    x = random_input(2, 22)
    content = request_of(x, **PAIRS)["content"]
    response = http.post(ROUTE, content=iter([content[:9], content[9:]]))
    assert_same(output_of(response), reference.call(STATE, x, **PAIRS))
