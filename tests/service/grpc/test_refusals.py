import json
from pathlib import Path

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.layers import random_input
from tests.service.calls import ask, marked, metric, upload
from tests.service.grpc.calls import message_of, parameters_of, refusal_of, request_of
from tests.service.lookups import FEED

LAYER, NETWORK = "grpc-layer", "grpc-network"
X = random_input(1, 8)
STATUSES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND"}
TENSOR = {"name": "input", "datatype": "UINT8", "shape": [1, 8]}


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": "absent"},
        {"model": "-name"},
        {"version": "7"},
        {"version": "latest"},
        {"id": "x" * 1025},
        {"inputs": []},
        {"inputs": [TENSOR, TENSOR]},
        {"inputs": [TENSOR | {"name": "other"}]},
        {"inputs": [TENSOR | {"datatype": "BF16"}]},
        {"inputs": [TENSOR | {"shape": [8, 1]}]},
        {"inputs": [TENSOR | {"shape": [-1, 8]}]},
        {"inputs": [TENSOR | {"shape": [0, 2**31, 2**31]}]},
        {"inputs": [TENSOR | {"shape": [1] * 32 + [8]}]},
        {"outputs": [{"name": "other"}]},
        {"outputs": [{"name": "output"}] * 2},
        {"parameters": {"scael": 1.0}},
        {"parameters": {"input_scale": 1.0}},
        {"parameters": {"input_scale": -1.0, "input_zero_point": 0}},
        {"parameters": {"input_scale": "big", "input_zero_point": 0}},
        {"parameters": {"activation": "sine"}},
        {"model": NETWORK},
    ],
    ids=lambda wrong: str(wrong)[:80],
)
def test_an_error_has_its_status_and_the_words_of_http(rpc, http, wrong):
    body = {"inputs": [TENSOR], "parameters": {}} | wrong
    model, version = body.pop("model", LAYER), body.pop("version", "1")
    inputs = [tensor | {"data": X.ravel().tolist()} for tensor in body["inputs"]]
    path = f"/v2/models/{model}/versions/{version}/infer"
    answer = http.post(path, content=json.dumps(body | {"inputs": inputs}))
    found = refusal_of(
        rpc.ModelInfer,
        model_name=model,
        model_version=version,
        raw_input_contents=[X.tobytes()] * len(inputs),
        **body | {"parameters": parameters_of(**body["parameters"])},
    )
    assert found == (STATUSES[answer.status_code], answer.json()["code"], answer.json()["error"])


@pytest.mark.parametrize(
    ("tensor", "raw", "words"),
    [
        ({}, [bytes(7)], "has 7 bytes; it must have 8 for uint8 of shape [1, 8]"),
        ({}, [bytes(8)] * 2, "has 2 entries; it must have 1"),
        ({}, [], "uint_contents has 0 values; it must have 8"),
        ({"shape": [2**31, 2**31, 8]}, [bytes(8)], "has 8 bytes"),
        ({"contents": {"uint_contents": [1] * 8}}, [bytes(8)], "has 1 entries; it must have 0"),
        ({"contents": {"uint_contents": [1] * 9}}, [], "has 9 values"),
        ({"contents": {"uint_contents": [1] * 7 + [256]}}, [], "uint_contents[7] is 256"),
        ({"contents": {"fp32_contents": [1] * 8}}, [], "it must have only uint_contents"),
        ({"datatype": "FP16", "contents": {"fp32_contents": [1] * 8}}, [], "no field for FP16"),
        ({"datatype": "BOOL"}, [b"\2" * 8], "it must be 0 or 1"),
    ],
)
def test_contents_must_match_their_shape_and_type(rpc, http, tensor, raw, words):
    fields = {"model_name": LAYER, "inputs": [TENSOR | tensor], "raw_input_contents": raw}
    status, code, message = refusal_of(rpc.ModelInfer, **fields)
    assert (status, code) == ("INVALID_ARGUMENT", "invalid_tensor")
    assert words in message
    assert metric(http, "sparse8_queue_bytes") == 0


def test_a_damaged_version_is_data_loss(rpc, http, server, name):
    folder = Path(server.store, "models", name)
    folder.mkdir()
    (folder / "1.safetensors").write_bytes(b"not a model")
    expected = "DATA_LOSS", "damaged_model", ask(http, name).json()["error"]
    assert refusal_of(rpc.infer, name, X) == refusal_of(rpc.ModelMetadata, name=name) == expected
    assert not rpc.ModelReady(name=name).ready
    upload(http, name, marked(1))
    assert rpc.ModelReady(name=name).ready


@pytest.mark.parametrize(
    ("method", "message", "words"),
    [
        ("ModelInfer", b"\x0a\x05ab", "not valid protobuf"),
        ("ModelInfer", b"\xff" * 30, "not valid protobuf"),
        ("ModelInfer", b"\x2a\x00" * 10**6, "more than 4096"),
        ("ModelMetadata", b"\x0a\x02\xff\xff", "not valid protobuf"),
        ("ModelMetadata", bytes(10**6), "takes at most 4096"),
    ],
    ids=range(5),
)
def test_a_malformed_message_is_bad_input(rpc, method, message, words):
    status, code, found = refusal_of(rpc.send, method, message)
    assert (status, code) == ("INVALID_ARGUMENT", "invalid_request")
    assert words in found


VALID = [
    message_of(request_of(LAYER, X, output_scale=0.5, output_zero_point=3)),
    message_of(request_of(NETWORK, FEED, typed=True, dynamic="row")),
]


@given(
    st.sampled_from(VALID),
    st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=2)), max_size=3),
)
def test_no_mutation_of_a_message_is_a_fault_of_the_server(rpc, valid, edits):
    message = bytearray(valid)
    for at, replacement in edits:
        at %= len(message)
        message[at : at + 1] = replacement
    status = rpc.start("ModelInfer", bytes(message)).code()
    assert status in (
        grpc.StatusCode.OK,
        grpc.StatusCode.INVALID_ARGUMENT,
        grpc.StatusCode.NOT_FOUND,
    )


def test_a_refusal_is_logged_under_the_id_that_it_gives(rpc, server):
    error = rpc.start("ModelInfer", message_of(request_of("\n\x1b[2J", np.zeros(1)))).exception()
    id = dict(error.trailing_metadata())["x-request-id"]
    (event,) = (event for event in server.events() if event.get("request_id") == id)
    assert (event["model"], event["status"]) == ("\n\x1b[2J", "INVALID_ARGUMENT")
    assert error.details().isprintable()
