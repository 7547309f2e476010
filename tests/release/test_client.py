"""The names of client.md."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import sparse8
from sparse8_client import AsyncClient, Client, ClientError, Inference, ServerError, TransportError
from tests.release.harness import (
    ARRAYS,
    FIXTURES,
    assert_answers_as,
    assert_holds,
    assert_same,
    recorded,
)

X, Y = ARRAYS["uint8"], recorded("layer", "uint8")


class Awaited:
    """An `AsyncClient` behind the methods of a `Client`, so that one test serves both."""

    def __init__(self, runner, *arguments, **keywords):
        self.runner = runner
        self.client = AsyncClient(*arguments, **keywords)

    def __getattr__(self, name):
        method = getattr(self.client, "aclose" if name == "close" else name)
        return lambda *arguments, **keywords: self.runner.run(method(*arguments, **keywords))


@pytest.fixture(params=["sync", "async"])
def kind(request):
    return request.param


@pytest.fixture
def connect(kind):
    clients = []
    with asyncio.Runner() as runner:
        make = Client if kind == "sync" else partial(Awaited, runner)

        def connect(*arguments, **keywords):
            clients.append(make(*arguments, **keywords))
            return clients[-1]

        yield connect
        for client in clients:
            client.close()


def test_inference(connect, served):
    client = connect(served.url)
    assert_answers_as("bare", partial(client.infer, "FfN"))
    assert_same(client.infer(name="ffn", x=X, version=2, activation=None), Y)
    assert_same(client.infer("FfN", ARRAYS["float32"].tolist()), recorded("bare", "float32"))

    details = client.infer_with_details(name="ffn", x=X, version="2")
    assert isinstance(details, Inference)
    assert_same(details.output, Y)
    assert (details.version, details.scale, details.zero_point) == ("2", 0.0625, 100)
    details = client.infer_with_details("ffn", X, output_datatype="FP32")
    assert (details.version, details.scale, details.zero_point) == ("3", None, None)


def test_models_metadata_and_download(connect, guarded_by_flags, tmp_path):
    client = connect(url=guarded_by_flags.url, api_key="all-key", timeout=None)
    (model,) = (model for model in client.models() if model["name"] == "FfN")
    assert_holds(model, {"version": "1", "state": "READY"})
    assert len(client.metadata("ffn")["layers"]) == 2
    assert len(client.metadata(name="ffn", version=2)["layers"]) == 1

    (tmp_path / "latest.safetensors").write_bytes(client.download("ffn"))
    assert_answers_as("chain", sparse8.load(tmp_path / "latest.safetensors"))
    for format in "json", "qcir":
        path = tmp_path / f"older.{format}"
        path.write_bytes(client.download(name="ffn", version=2, format=format))
        assert_answers_as("layer", sparse8.load(path))


def test_every_source(connect, kind, served):
    client, model = connect(served.url), sparse8.load(FIXTURES / "layer.json")
    state = model.layers[0].to_state()
    fields = (
        *("serialization_version", "bias", "out_features_block_size", "in_features_block_size"),
        *("weight_scales", "weight_zero_points", "per_tensor", "row_block_indices"),
        *("col_block_indices", "weight_values", "out_features", "in_features"),
    )
    sources = [
        (FIXTURES / "layer.safetensors", {}),
        (str(FIXTURES / "chain.json"), {"layers": ["0"]}),
        ((FIXTURES / "layer.json").read_bytes(), {}),
        ((FIXTURES / "layer.safetensors").read_bytes(), {"format": "safetensors"}),
        (model, {}),
        (model.layers[0], {}),
        (state, {}),
    ]
    for number, (source, keywords) in enumerate(sources):
        name = f"{kind}-{number}"
        answer = client.upload(name=name, source=source, **keywords)
        assert (answer["name"], answer["version"], len(answer["layers"])) == (name, "1", 1)
        assert_same(client.infer(name, X), Y)
    client.upload(f"{kind}-tuple", tuple(state[field] for field in fields))
    assert_answers_as("bare", partial(client.infer, f"{kind}-tuple"))


def test_with_blocks_and_delete(served):
    async def delete_awaited():
        async with AsyncClient(served.url) as client:
            await asyncio.gather(client.delete("gone-0"), client.delete(name="gone-1", version=1))

    # Each delete takes a second, so they go together.
    names = {f"gone-{number}" for number in range(4)}
    with Client(served.url) as client, ThreadPoolExecutor() as pool:
        for name in names:
            client.upload(name, FIXTURES / "layer.json")
        deletes = [
            pool.submit(asyncio.run, delete_awaited()),
            pool.submit(client.delete, "gone-2"),
            pool.submit(client.delete, name="gone-3", version=1),
        ]
        assert [delete.result() for delete in deletes] == [None] * 3
        assert not names & {model["name"] for model in client.models()}


def test_progress(connect, served):
    last = {}

    def progress(direction, done, total):
        last[direction] = done, total

    x = np.zeros((50_000, 22), np.uint8)
    y = connect(served.url, progress=progress).infer("ffn", x)
    assert last["send"][0] == last["send"][1] > x.nbytes
    assert last["receive"][0] > y.nbytes


def test_errors(connect, served, tmp_path):
    client = connect(served.url)
    with pytest.raises(ServerError) as caught:
        client.metadata("absent")
    assert (caught.value.status, caught.value.code) == (404, "unknown_model")
    assert str(caught.value) == served.http.get("/v2/models/absent").json()["error"]
    with pytest.raises(ClientError):
        client.metadata("a/b")
    with pytest.raises(OSError):
        client.upload("absent", tmp_path / "absent.json")
    assert issubclass(ServerError, ClientError)
    assert issubclass(TransportError, ClientError)


def test_timeout(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TransportError):
        connect(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05).models()


def test_retries_and_a_path_prefix(connect):
    paths = []

    class BusyProxy(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(503)
            self.send_header("Retry-After", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), BusyProxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            with pytest.raises(ServerError) as caught:
                connect(f"http://127.0.0.1:{proxy.server_port}/prefix", retries=2).models()
        finally:
            proxy.shutdown()
    assert (caught.value.status, caught.value.code) == (503, None)
    assert paths == ["/prefix/v2/models"] * 3
