"""A network is a model like any other, and a graph is a program that must be bounded."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from sparse8 import Network, formats
from tests.formats import graphs
from tests.layers import assert_same
from tests.runtime.network.graphs import WIDTH, encoder, floats, state_of, tokens
from tests.servers import eventually, running_server
from tests.service.calls import (
    assert_refused,
    connect,
    metric,
    named_outputs,
    named_request,
)

ENCODER = encoder()
TOKENS = tokens(2, 7)
# Its inputs say how much memory and time it takes.
GREEDY = """g (float[1, 24] x, int64[2] shape) => (float[1, 24] y, float[n, 24] wide) {
    wide = Expand(x, shape)
    narrow = ReduceMax<axes=[0]>(wide)
    y = LAYER a (narrow)
}"""
SLOW = """g (float[n, 24] x) => (float[n, 24] y) {
    q = LAYER a (x)
    k = Transpose(q)
    scores = MatMul(q, k)
    weights = Softmax(scores)
    y = MatMul(weights, q)
}"""


def put(http, name, content, format="safetensors"):
    return http.put(f"/v2/models/{name}", params={"format": format}, content=content)


def call(http, name, inputs, binary=False, **request):
    return http.post(f"/v2/models/{name}/infer", **named_request(inputs, binary, **request))


def assert_all_same(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        assert_same(actual[name], expected[name])


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """Most of these networks come from the store, as they do on another replica."""
    store = tmp_path_factory.mktemp("store")
    for name, state in {"encoder": ENCODER, "greedy": state_of(GREEDY)}.items():
        (store / "models" / name).mkdir(parents=True)
        formats.write_file(state, store / "models" / name / "1.safetensors")
    limits = "--max-call-bytes=256MB", "--max-output-bytes=1MB"
    with running_server("--store", store, *limits) as server, connect(server) as client:
        yield client
        assert_all_same(named_outputs(call(client, "encoder", TOKENS)), Network(ENCODER)(TOKENS))
        eventually(lambda: metric(client, "sparse8_queue_bytes") == 0)


def test_metadata_and_config_have_the_graphs_own_tensors(http):
    metadata = http.get("/v2/models/encoder").json()
    assert metadata["kind"] == "network"
    assert metadata["inputs"] == [
        {"name": name, "datatype": "INT64", "shape": [-1, -1]} for name in ("ids", "mask")
    ]
    assert [layer["name"] for layer in metadata["layers"]] == ["q", "k", "v"]
    assert http.get("/v2/models/encoder/config").json()["output"] == [
        {"name": "hidden", "data_type": "TYPE_FP32", "dims": [-1, -1, WIDTH]},
        {"name": "pooled", "data_type": "TYPE_FP32", "dims": [-1, WIDTH]},
    ]
    assert metric(http, "sparse8_model_bytes", model="encoder") == Network(ENCODER).nbytes


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("dynamic", [None, "row", "tensor"])
def test_answers_are_the_librarys(http, binary, dynamic):
    response = call(http, "encoder", TOKENS, binary, parameters={"dynamic": dynamic})
    assert_all_same(named_outputs(response), Network(ENCODER)(TOKENS, dynamic=dynamic))


def test_outputs_can_be_picked_and_each_has_its_own_form(http):
    expected = Network(ENCODER)(TOKENS)
    response = call(http, "encoder", TOKENS, outputs=[{"name": "pooled"}])
    assert_all_same(named_outputs(response), {"pooled": expected["pooled"]})
    mixed = [{"name": "hidden", "parameters": {"binary_data": True}}, {"name": "pooled"}]
    response = call(http, "encoder", TOKENS, outputs=mixed)
    assert response.content.endswith(expected["hidden"].tobytes())
    assert_all_same(named_outputs(response), expected)


def test_no_answer_depends_on_another_request(http):
    network, feeds = Network(ENCODER), [tokens(1 + seed % 3, 9, seed) for seed in range(24)]
    with ThreadPoolExecutor(12) as pool:
        responses = pool.map(lambda feed: call(http, "encoder", feed, True), feeds)
    for feed, response in zip(feeds, responses, strict=True):
        assert_all_same(named_outputs(response), network(feed))


def test_upload_swap_download_and_delete(http):
    model, feed = graphs.residual_mlp()
    first = put(http, "net", model.SerializeToString(), "onnx")
    assert (first.status_code, first.json()["warnings"]) == (201, [])
    expected = Network(graphs.read(model))(feed)
    assert_all_same(named_outputs(call(http, "net", feed)), expected)

    assert put(http, "net", formats.write(ENCODER, "safetensors")).json()["version"] == "2"
    assert list(named_outputs(call(http, "net", TOKENS))) == ["hidden", "pooled"]
    for format in "safetensors", "onnx":
        file = http.get(f"/v2/models/net/versions/1/weights?format={format}").content
        assert_all_same(Network(formats.read(file, format))(feed), expected)
    assert_refused(http.get("/v2/models/net/weights"), 400, "invalid_file", "safetensors")
    assert http.delete("/v2/models/net/versions/2").status_code == 204
    assert_all_same(named_outputs(call(http, "net", feed, True)), expected)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"ids": TOKENS["ids"]}, ["'mask' is missing"]),
        (TOKENS | {"more": TOKENS["ids"]}, ["'more' is unknown"]),
        (TOKENS | {"ids": floats(2, 7)}, ["'ids'", "int64"]),
        (TOKENS | {"ids": TOKENS["ids"][0]}, ["'ids' has shape [7]"]),
        (TOKENS | {"mask": TOKENS["mask"][:1]}, ["'mask' has shape [1, 7]"]),
        (TOKENS | {"ids": np.full((2, 7), 100)}, ["'ids'", "0 to 99"]),
        (TOKENS | {"ids": np.full((2, 7), -1)}, ["'ids'", "is -1"]),
        (tokens(1, 41), ["'ids'", "at most 40"]),
    ],
)
@pytest.mark.parametrize("binary", [False, True])
def test_a_bad_input_is_named(http, inputs, words, binary):
    assert_refused(call(http, "encoder", inputs, binary), 400, "invalid_tensor", *words)


@pytest.mark.parametrize("value", [1.5, True, "1", 2**63])
def test_a_bad_token_in_json_is_named(http, value):
    request = json.loads(named_request(TOKENS)["content"])
    request["inputs"][1]["data"][3] = value
    response = http.post("/v2/models/encoder/infer", json=request)
    assert_refused(response, 400, "invalid_tensor", "'mask'", "data[3]")


def test_a_chains_parameter_and_an_unknown_output_are_refused(http):
    response = call(http, "encoder", TOKENS, parameters={"activation": "relu"})
    assert_refused(response, 400, "invalid_parameter", "activation")
    response = call(http, "encoder", TOKENS, outputs=[{"name": "logits"}])
    assert_refused(response, 400, "invalid_request", "'logits'", "'pooled'")


@pytest.mark.parametrize(
    ("rows", "setting"), [(10**11 // 96, "max_call_bytes"), (20_000, "max_output_bytes")]
)
def test_a_call_that_takes_too_much_memory(http, rows, setting):
    inputs = {"x": floats(1, WIDTH), "shape": np.array([rows, WIDTH])}
    assert_refused(call(http, "greedy", inputs, True), 413, "too_large", setting)
    assert call(http, "greedy", inputs | {"shape": np.array([2, WIDTH])}).is_success


def test_an_output_that_json_cannot_carry(http):
    inputs = {"x": floats(1, WIDTH), "shape": np.array([1, WIDTH])}
    inputs["x"][0, 0] = np.inf
    wanted = [{"name": "wide", "parameters": {"binary_data": False}}]
    response = call(http, "greedy", inputs, True, outputs=wanted)
    assert_refused(response, 400, "invalid_tensor", "'wide'", "binary")


def test_a_call_that_takes_too_long():
    with running_server("--max-call-seconds=0.5") as server, connect(server) as http:
        put(http, "slow", formats.write(state_of(SLOW), "safetensors")).raise_for_status()
        response = call(http, "slow", {"x": np.ones((400_000, WIDTH), np.float32)}, True)
        assert_refused(response, 413, "too_slow", "max_call_seconds")
        assert http.get("/v2/health/ready").is_success


def with_a_loop(model):
    text = "b (int64 i, bool go) => (bool on, bool z) {on = Identity(go) z = Not(go)}"
    body = onnx.parser.parse_graph(text)
    model.graph.node.append(onnx.helper.make_node("Loop", ["", ""], ["looped"], body=body))
    model.graph.output.append(onnx.helper.make_tensor_value_info("looped", 9, None))


def with_a_scan(model):
    body = onnx.parser.parse_graph("b (float[8] a) => (float[8] z) {z = Neg(a)}")
    node = onnx.helper.make_node("Scan", ["x"], ["scanned"], body=body, num_scan_inputs=1)
    model.graph.node.append(node)
    model.graph.output.append(onnx.helper.make_tensor_value_info("scanned", 1, None))


def with_a_foreign_operator(model):
    next(node for node in model.graph.node if node.op_type == "Sigmoid").domain = "com.example"
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))


def with_external_data(model):
    tensor = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    tensor.ClearField("raw_data")


@pytest.mark.parametrize(
    ("spoil", "word"),
    [
        (with_a_loop, "Loop"),
        (with_a_scan, "Scan"),
        (with_a_foreign_operator, "com.example"),
        (with_external_data, "external"),
    ],
)
def test_what_an_upload_may_not_hold_is_named(http, spoil, word):
    model, _ = graphs.residual_mlp()
    spoil(model)
    assert_refused(put(http, "bad", model.SerializeToString(), "onnx"), 400, "invalid_file", word)
    assert http.get("/v2/models/bad").status_code == 404


def test_safetensors_is_no_way_round_the_refusals(http):
    model, _ = graphs.residual_mlp()
    with_a_scan(model)
    file = formats.write(graphs.read(model), "safetensors")
    assert_refused(put(http, "bad", file), 400, "invalid_file", "Scan")


def test_constants_that_expand_are_refused_at_upload(http):
    text = GREEDY.replace(", int64[2] shape", "").replace("Expand(x", "Expand(one")
    file = formats.write(state_of(text, {"one": 1.0, "shape": [10**9, WIDTH]}), "safetensors")
    assert_refused(put(http, "bad", file), 400, "invalid_file", "max_call_bytes")
