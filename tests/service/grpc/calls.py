"""gRPC with no stubs: messages are built from dicts."""

from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from sparse8_service.grpc.messages import SERVICE, message_class
from sparse8_service.registry.signature import DATATYPE_OF, DTYPES

FIELDS = {
    "BOOL": "bool_contents",
    "INT8": "int_contents",
    "UINT8": "uint_contents",
    "INT64": "int64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}
_KINDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


class Rpc:
    """`rpc.ModelReady(name="m")` makes that call."""

    def __init__(self, channel, key):
        self.channel = channel
        self.metadata = [("authorization", f"Bearer {key}")] if key else []

    def __getattr__(self, method):
        def call(**fields):
            request = message_class(f"{method}Request")(**fields)
            return self.send(method, request.SerializeToString())

        return call

    def start(self, method, message, timeout=120, **options):
        parse = message_class(f"{method}Response").FromString
        call = self.channel.unary_unary(f"/{SERVICE}/{method}", response_deserializer=parse)
        return call.future(message, timeout, self.metadata, **options)

    def send(self, method, message, **options):
        return self.start(method, message, **options).result()

    def infer(self, *arguments, **options):
        return outputs_of(self.ModelInfer(**request_of(*arguments, **options)))

    def stream(self, requests):
        parse = message_class("ModelStreamInferResponse").FromString
        call = self.channel.stream_stream(f"/{SERVICE}/ModelStreamInfer", None, parse)
        return call(map(message_of, requests), 120, self.metadata)


@contextmanager
def dial(server, key=None):
    """A connection of its own, which takes answers of any size."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.grpc, options) as channel:
        yield Rpc(channel, key)


def parameters_of(**parameters):
    return {name: {_KINDS[type(value)]: value} for name, value in parameters.items()}


def request_of(model, inputs, typed=False, **parameters):
    """The fields of a `ModelInferRequest`."""
    inputs = inputs if isinstance(inputs, dict) else {"input": inputs}
    tensors = []
    for name, x in inputs.items():
        tensors.append({"name": name, "datatype": DATATYPE_OF[x.dtype], "shape": x.shape})
        if typed:
            tensors[-1]["contents"] = {FIELDS[DATATYPE_OF[x.dtype]]: x.ravel().tolist()}
    return {
        "model_name": model,
        "inputs": tensors,
        "parameters": parameters_of(**parameters),
        "raw_input_contents": [] if typed else [x.tobytes() for x in inputs.values()],
    }


def message_of(fields):
    return message_class("ModelInferRequest")(**fields).SerializeToString()


def outputs_of(response):
    return {
        output.name: np.frombuffer(raw, DTYPES[output.datatype]).reshape(output.shape)
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def refusal_of(call, *arguments, **fields):
    """The status's name, our code and the message."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **fields)
    error = raised.value
    return error.code().name, dict(error.trailing_metadata()).get("x-error-code"), error.details()
