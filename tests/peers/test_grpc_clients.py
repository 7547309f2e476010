"""Stock gRPC clients get the bits that HTTP gives."""

import asyncio
import base64
import json
import subprocess
import sys
from pathlib import Path

import kserve
import numpy as np
import pytest

import sparse8_client
from sparse8_service.grpc.messages import SERVICE
from sparse8_service.registry.signature import DATATYPE_OF
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.servers import running_server
from tests.service.calls import connect, upload
from tests.service.grpc.calls import request_of
from tests.service.lookups import FEED, upload_lookup

FEEDS = {"layer": {"input": random_input(3, 8)}, "network": FEED}


@pytest.fixture(scope="module")
def server():
    with running_server("--grpc-port=0") as running, connect(running) as http:
        upload(http, "layer", random_state(6, 8, **PAIRS)).raise_for_status()
        upload_lookup(http, "network").raise_for_status()
        yield running


def over_http(server, model, **parameters):
    with sparse8_client.Client(server.url) as client:
        return client.infer(model, FEEDS[model], **parameters)


def test_tritonclient(server):
    addresses = server.grpc, server.url.removeprefix("http://")
    command = [sys.executable, "-m", "tests.peers.triton_over_grpc", *addresses]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize(
    ("model", "parameters"),
    [("layer", {}), ("layer", {"output_scale": 0.25, "output_zero_point": 9}), ("network", {})],
)
def test_kserve(server, model, parameters, typed):
    inputs = [
        kserve.InferInput(name, x.shape, DATATYPE_OF[x.dtype], x.ravel().tolist() if typed else x)
        for name, x in FEEDS[model].items()
    ]
    # Its parameters cannot be floats.
    sent = {name: str(v) if isinstance(v, float) else v for name, v in parameters.items()}

    async def call():
        async with kserve.InferenceGRPCClient(server.grpc) as client:
            assert await client.is_server_live() and await client.is_server_ready()
            assert await client.is_model_ready(model)
            return await client.infer(kserve.InferRequest(model, inputs, parameters=sent))

    found = {output.name: output.as_numpy() for output in asyncio.run(call()).outputs}
    for name, y in over_http(server, model, **parameters).items():
        assert_same(found[name], y)


def grpcurl(server, *arguments, data=None):
    flags = ["-d", json.dumps(data)] if data else []
    command = ["grpcurl", "-plaintext", *flags, server.grpc, *arguments]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("model", FEEDS)
def test_grpcurl_needs_only_reflection(server, model):
    request = request_of(model, FEEDS[model], typed=True)
    answer = json.loads(grpcurl(server, f"{SERVICE}/ModelInfer", data=request))
    expected = over_http(server, model)
    assert [output["name"] for output in answer["outputs"]] == list(expected)
    for raw, y in zip(answer["rawOutputContents"], expected.values(), strict=True):
        assert_same(np.frombuffer(base64.b64decode(raw), y.dtype), y.ravel())


def test_grpcurl_lists_the_services_and_checks_health(server):
    assert SERVICE in grpcurl(server, "list").split()
    assert json.loads(grpcurl(server, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
