"""Stock tritonclient over gRPC, against HTTP. It cannot share a process with KServe's client."""

import asyncio
import queue
import sys

import pytest
import tritonclient.grpc as over_grpc
import tritonclient.grpc.aio
import tritonclient.http as over_http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import sparse8_service.grpc.transport  # noqa: F401  ours must import beside it
from tests.layers import assert_same, random_input
from tests.service.lookups import FEED

CASES = [
    ("layer", {"input": random_input(3, 8)}, ["output"], {}),
    (
        "layer",
        {"input": random_input(3, 8)},
        ["output"],
        {"output_scale": 0.5, "output_zero_point": 3},
    ),
    ("network", FEED, ["scores", "best"], {}),
]


def inputs_of(module, feed):
    return [
        module.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in feed.items()
    ]


async def infer_with_asyncio(address, model, inputs, parameters):
    async with tritonclient.grpc.aio.InferenceServerClient(address) as client:
        assert await client.is_model_ready(model)
        return await client.infer(model, inputs, parameters=parameters)


def check_inference(grpc, http, address):
    results = queue.Queue()

    def keep(result, error):
        results.put(error or result)

    grpc.start_stream(keep)
    for model, feed, outputs, parameters in CASES:
        expected = http.infer(model, inputs_of(over_http, feed), parameters=parameters)
        inputs = inputs_of(over_grpc, feed)
        grpc.async_infer(model, inputs, keep, parameters=parameters)
        grpc.async_stream_infer(
            model, inputs, parameters=parameters, enable_empty_final_response=True
        )
        for result in (
            grpc.infer(model, inputs, parameters=parameters, client_timeout=60, priority=1),
            asyncio.run(infer_with_asyncio(address, model, inputs, parameters)),
            results.get(timeout=60),
            results.get(timeout=60),
        ):
            for name in outputs:
                assert_same(result.as_numpy(name), expected.as_numpy(name))
    grpc.stop_stream()
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*no model named 'absent'"):
        grpc.infer("absent", inputs)


def check_extensions(grpc, http):
    best = grpc.infer("network", inputs_of(over_grpc, FEED)).as_numpy("best")
    classes = [
        client.infer(
            "network",
            inputs_of(module, FEED),
            outputs=[module.InferRequestedOutput("scores", class_count=2)],
        ).as_numpy("scores")
        for client, module in ((grpc, over_grpc), (http, over_http))
    ]
    assert_same(*classes)
    assert [int(row[0].split(b":")[1]) for row in classes[0]] == best.tolist()

    (found,) = grpc.get_inference_statistics("network").model_stats
    (expected,) = http.get_inference_statistics("network")["model_stats"]
    assert found.inference_count == expected["inference_count"] > 0
    assert found.inference_stats.queue.ns == expected["inference_stats"]["queue"]["ns"] > 0
    assert len(grpc.get_inference_statistics().model_stats) == 2
    assert len(http.get_inference_statistics()["model_stats"]) == 2
    assert grpc.is_server_live() and grpc.is_server_ready() and not grpc.is_model_ready("absent")
    assert (
        grpc.get_model_repository_index(as_json=True)["models"] == http.get_model_repository_index()
    )
    assert grpc.get_model_metadata("network").inputs[1].datatype == "BOOL"
    config = grpc.get_model_config("layer", as_json=True)["config"]
    assert config["output"] == [{"name": "output", "data_type": "TYPE_UINT8", "dims": ["-1", "6"]}]


def check_that_our_messages_are_tritons():
    from sparse8_service.grpc.messages import POOL

    def check(ours, theirs):
        for field in ours.fields:
            twin = theirs.fields_by_name[field.name]
            facts = [(each.number, each.type, each.is_repeated) for each in (field, twin)]
            assert facts[0] == facts[1], field.full_name
            if field.message_type:
                check(field.message_type, twin.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert twin.enum_type.values_by_name[value.name].number == value.number

    theirs = over_grpc.service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    for method in POOL.FindServiceByName(theirs.full_name).methods:
        check(method.input_type, theirs.methods_by_name[method.name].input_type)
        check(method.output_type, theirs.methods_by_name[method.name].output_type)


if __name__ == "__main__":
    address, url = sys.argv[1:]
    clients = over_grpc.InferenceServerClient(address), over_http.InferenceServerClient(url)
    check_that_our_messages_are_tritons()
    check_inference(*clients, address)
    check_extensions(*clients)
