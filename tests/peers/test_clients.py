"""Triton's and KServe's own clients, unmodified."""

import asyncio

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import reference
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.servers import running_server
from tests.service.calls import connect, upload

OLD, NEW = random_state(40, 24, seed=1), random_state(40, 24, seed=2)
KEY = {"Authorization": "Bearer infer"}


@pytest.fixture(scope="module")
def url():
    with running_server("--api-key=manage", "--infer-key=infer") as server:
        for state in (OLD, NEW):
            upload(connect(server, "manage"), "ffn", state).raise_for_status()
        yield server.url


@pytest.fixture
def client(url):
    with triton.InferenceServerClient(url.removeprefix("http://")) as connected:
        yield connected


def triton_infer(client, x, binary=True, name="ffn", **options):
    tensor = triton.InferInput("input", x.shape, np_to_triton_dtype(x.dtype))
    tensor.set_data_from_numpy(x, binary_data=binary)
    return client.infer(name, [tensor], headers=dict(KEY), **options)


def test_triton_health_metadata_config_and_index(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("ffn", "1", KEY)
    assert not client.is_model_ready("ffn", "3", KEY)
    assert client.get_server_metadata(KEY)["name"] == "sparse8"
    assert client.get_model_metadata("ffn", headers=KEY)["versions"] == ["1", "2"]
    assert client.get_model_config("ffn", "1", KEY)["input"][0]["dims"] == [-1, 24]
    index = [{"name": "ffn", "version": version, "state": "READY"} for version in "12"]
    assert client.get_model_repository_index(KEY) == index


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [None, False, True])
@pytest.mark.parametrize(("dtype", "parameters"), [("u1", PAIRS), ("f4", {})])
def test_triton_inference(client, compression, binary_in, binary_out, dtype, parameters):
    x = random_input(50, 24, dtype=dtype)
    result = triton_infer(
        client,
        x,
        binary_in,
        outputs=None if binary_out is None else [triton.InferRequestedOutput("output", binary_out)],
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
        parameters=parameters,
    )
    assert_same(result.as_numpy("output"), reference.call(NEW, x, **parameters))


def test_triton_pins_a_version_and_sends_its_own_parameters(client):
    x = random_input(2, 24, dtype=np.float16)
    own = {"request_id": "r1", "priority": 2, "timeout": 10**6, "sequence_id": 7}
    result = triton_infer(client, x, model_version="1", **own)
    assert_same(result.as_numpy("output"), reference.call(OLD, x))
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("r1", "1")


def test_triton_reads_our_errors(client):
    with pytest.raises(InferenceServerException, match="must be 24"):
        triton_infer(client, random_input(1, 5, dtype="f4"))
    with pytest.raises(InferenceServerException, match="no model named 'absent'"):
        triton_infer(client, random_input(1, 24, dtype="f4"), name="absent")


def with_kserve(job):
    async def run():
        client = InferenceRESTClient(RESTConfig(protocol="v2", retries=0))
        try:
            return await job(client)
        finally:
            await client.close()

    return asyncio.run(run())


def kserve_infer(url, x, binary, **parameters):
    tensor = InferInput("input", list(x.shape), np_to_triton_dtype(x.dtype))
    tensor.set_data_from_numpy(x, binary_data=binary)
    request = InferRequest("ffn", [tensor], request_id="r2", parameters=parameters)
    return with_kserve(lambda client: client.infer(url, request, "ffn", headers=dict(KEY)))


def test_kserve_health(url):
    assert with_kserve(lambda client: client.is_server_live(url))
    assert with_kserve(lambda client: client.is_server_ready(url))
    assert with_kserve(lambda client: client.is_model_ready(url, "ffn", KEY))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("dtype", "parameters"), [("u1", PAIRS), ("f4", {})])
def test_kserve_inference(url, binary, dtype, parameters):
    x = random_input(50, 24, dtype=dtype)
    response = kserve_infer(url, x, binary, binary_data_output=binary, **parameters)
    assert (response.id, response.model_name) == ("r2", "ffn")
    assert_same(response.outputs[0].as_numpy(), reference.call(NEW, x, **parameters))


def test_kserve_reads_our_errors(url):
    with pytest.raises(httpx.HTTPStatusError, match="must be 24"):
        kserve_infer(url, random_input(1, 5, dtype="f4"), binary=False)
