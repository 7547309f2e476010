"""Stock clients on a real network."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.http as triton
from kserve import InferInput, InferRequest

import sparse8
from benchmarks.models import zoo
from tests.layers import assert_same
from tests.peers.test_clients import with_kserve
from tests.servers import running_server
from tests.service.calls import connect

IDS = np.array([[101, 1037, 6919, 2143, 102], [101, 11771, 102, 0, 0]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).astype(np.int64)}


def triton_client(server):
    return triton.InferenceServerClient(server.url.removeprefix("http://"))


def by_triton(client, binary=True, version=""):
    """The version that answered, and its logits."""
    tensors = [
        triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x, binary)
        for name, x in INPUTS.items()
    ]
    result = client.infer("bert", tensors, version, [triton.InferRequestedOutput("logits", binary)])
    return result.get_response()["model_version"], result.as_numpy("logits")


def by_kserve(server, binary):
    tensors = [InferInput(name, list(x.shape), "INT64") for name, x in INPUTS.items()]
    for tensor, x in zip(tensors, INPUTS.values(), strict=True):
        tensor.set_data_from_numpy(x, binary)
    request = InferRequest("bert", tensors, parameters={"binary_data_output": binary})
    response = with_kserve(lambda client: client.infer(server.url, request, "bert"))
    return response.get_output_by_name("logits").as_numpy()


def test_distilberts_logits_are_the_librarys_through_a_swap_and_a_restart(tmp_path):
    files = {"1": zoo.quantized("distilbert"), "2": zoo.quantized("distilbert", 0.8)}
    expected = {version: sparse8.load(file)(INPUTS)["logits"] for version, file in files.items()}
    assert expected["1"].argmax(1).tolist() == [1, 0]  # "a wonderful film", "boring"
    assert not np.array_equal(*expected.values())
    swapped = threading.Event()

    def upload(version):
        response = http.put("/v2/models/bert?format=onnx", content=files[version].read_bytes())
        assert response.json()["version"] == version, response.text

    def call_through_the_swap():
        seen = []
        with triton_client(server) as own:
            while not swapped.wait(0.05):
                version, logits = by_triton(own)
                assert_same(logits, expected[version])
                seen.append(version)
            return [*seen, by_triton(own)[0]]

    with (
        running_server("--store", tmp_path) as server,
        connect(server) as http,
        triton_client(server) as client,
        ThreadPoolExecutor() as pool,
    ):
        upload("1")
        assert client.get_model_metadata("bert")["inputs"] == [
            {"name": name, "datatype": "INT64", "shape": [-1, -1]} for name in INPUTS
        ]
        (output,) = client.get_model_config("bert")["output"]
        assert output == {"name": "logits", "data_type": "TYPE_FP32", "dims": [-1, 2]}
        for binary in False, True:
            assert_same(by_triton(client, binary)[1], expected["1"])
            assert_same(by_kserve(server, binary), expected["1"])
        calling = pool.submit(call_through_the_swap)
        try:
            upload("2")
        finally:
            swapped.set()
        seen = calling.result()
        assert (seen[0], seen[-1], seen) == ("1", "2", sorted(seen))

    with running_server("--store", tmp_path) as server, triton_client(server) as client:
        assert_same(by_triton(client)[1], expected["2"])
        assert_same(by_triton(client, version="1")[1], expected["1"])
