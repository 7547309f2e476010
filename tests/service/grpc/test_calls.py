import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

import sparse8_client
from sparse8_service.grpc.messages import SERVICE
from tests.layers import PAIRS, assert_same, random_input
from tests.service.calls import infer, metric
from tests.service.grpc.calls import message_of, outputs_of, request_of
from tests.service.lookups import FEED

LAYER, NETWORK = "grpc-layer", "grpc-network"
X = random_input(3, 8)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape", "parameters"),
    [
        (np.uint8, (3, 8), {}),
        (np.uint8, (0, 8), {}),
        (np.int8, (8,), PAIRS | {"input_zero_point": -3, "activation": "relu"}),
        (np.float32, (2, 2, 8), {"dynamic": "row", "reduce_range": True}),
        (np.float64, (20_000, 8), {"output_datatype": "FP32"}),
    ],
)
def test_a_layer_answers_as_over_http(rpc, http, typed, dtype, shape, parameters):
    x = random_input(*shape, dtype=dtype)
    expected = infer(http, LAYER, x, binary=True, **parameters)
    assert_same(rpc.infer(LAYER, x, typed, **parameters)["output"], expected)


@pytest.mark.parametrize("typed", [False, True])
def test_a_network_answers_as_over_http(rpc, server, typed):
    with sparse8_client.Client(server.url) as client:
        expected = client.infer(NETWORK, FEED)
    found = rpc.infer(NETWORK, FEED, typed)
    assert list(found) == ["scores", "best"]
    for name, y in found.items():
        assert_same(y, expected[name])


def test_raw_and_typed_inputs_mix_and_outputs_can_be_chosen(rpc):
    request = request_of(NETWORK, FEED, typed=True)
    del request["inputs"][1]["contents"]
    request |= {"raw_input_contents": [FEED["mask"].tobytes()], "outputs": [{"name": "best"}]}
    ((name, best),) = outputs_of(rpc.ModelInfer(**request)).items()
    assert_same(best, rpc.infer(NETWORK, FEED)[name])


@pytest.mark.parametrize("id", ["", "mine", "é" * 1024])
def test_a_response_gives_the_id_the_version_and_the_pair(rpc, id):
    response = rpc.ModelInfer(**request_of(LAYER, X), id=id, model_version="1")
    assert (response.id, response.model_name, response.model_version) == (id, LAYER, "1")
    pair = response.outputs[0].parameters
    assert pair["scale"].double_param == np.float32(PAIRS["output_scale"])
    assert pair["zero_point"].int64_param == PAIRS["output_zero_point"]


def test_a_scale_may_be_text(rpc):
    as_text = rpc.infer(LAYER, X, output_scale="0.25", output_zero_point=9)
    assert_same(
        as_text["output"], rpc.infer(LAYER, X, output_scale=0.25, output_zero_point=9)["output"]
    )


def test_fields_of_a_later_protocol_and_compression_change_nothing(rpc):
    later = b"\xa0\x06\x01" + b"\xa9\x06" + bytes(8) + b"\xb2\x06\x02ab" + b"\xbd\x06" + bytes(4)
    message = later + message_of(request_of(LAYER, X))
    response = rpc.send("ModelInfer", message, compression=grpc.Compression.Gzip)
    assert_same(outputs_of(response)["output"], rpc.infer(LAYER, X)["output"])


def test_a_stream_answers_in_order_and_outlives_a_refusal(rpc):
    inputs = {"a": X, "b": X[:, :7], "c": X[1:]}
    a, b, c = rpc.stream(request_of(LAYER, x) | {"id": id} for id, x in inputs.items())
    assert [each.infer_response.id for each in (a, b, c)] == list(inputs)
    assert "its last size must be 8" in b.error_message
    assert_same(outputs_of(c.infer_response)["output"], outputs_of(a.infer_response)["output"][1:])


def test_the_server_and_its_models_are_described(rpc, http):
    assert rpc.ServerLive().live
    assert rpc.ServerReady().ready
    assert list(rpc.ServerMetadata().extensions) == http.get("/v2").json()["extensions"]
    assert [rpc.ModelReady(name=LAYER, version=v).ready for v in ("", "1", "2")] == [1, 1, 0]
    metadata = rpc.ModelMetadata(name=NETWORK)
    assert [(each.name, each.datatype, each.shape) for each in metadata.inputs] == [
        ("ids", "INT64", [-1, -1]),
        ("mask", "BOOL", [-1, -1]),
    ]
    (output,) = rpc.ModelConfig(name=LAYER).config.output
    assert (output.name, output.data_type, output.dims) == ("output", 2, [-1, 6])
    index = [(each.name, each.version, each.state) for each in rpc.RepositoryIndex().models]
    assert (LAYER, "1", "READY") in index


def test_calls_count_in_the_metrics(rpc, http):
    def counts():
        return np.array(
            [
                metric(http, "sparse8_requests_total", route="infer", status="OK"),
                metric(http, "sparse8_requests_total", route="infer", status="INVALID_ARGUMENT"),
                metric(http, "sparse8_errors_total", code="invalid_tensor", model=LAYER),
                metric(http, "sparse8_request_seconds_count", model=LAYER),
                metric(http, "sparse8_call_rows_sum", model=LAYER),
            ]
        )

    before = counts()
    rpc.infer(LAYER, X)
    with pytest.raises(grpc.RpcError):
        rpc.infer(LAYER, X[:, :7])
    assert (counts() - before).tolist() == [1, 1, 1, 1, 3]


@pytest.mark.parametrize("service", ["", SERVICE])
def test_the_standard_health_check(rpc, service):
    answer = health_pb2_grpc.HealthStub(rpc.channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    assert answer.status == answer.SERVING


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_every_service_that_it_lists(rpc, version):
    reflect = rpc.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )

    def ask(**fields):
        (response,) = reflect(iter([reflection_pb2.ServerReflectionRequest(**fields)]))
        return response

    names = [each.name for each in ask(list_services="").list_services_response.service]
    assert SERVICE in names
    for name in names:
        files = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
        file = descriptor_pb2.FileDescriptorProto.FromString(files[0])
        assert f"{file.package}.{file.service[0].name}" == name
