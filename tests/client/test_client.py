import asyncio
import subprocess
import sys
from uuid import uuid4

import ml_dtypes
import numpy as np
import pytest

import sparse8
from sparse8 import formats
from sparse8.spec.state import PYTORCH_FIELDS
from sparse8_client import AsyncClient, ClientError, ServerError, upload_sources
from tests.compression.samples import activations, float_layer
from tests.formats import graphs
from tests.servers import running_server

X = activations(6)
PAIR = {"input_scale": np.float32(0.1), "input_zero_point": np.int64(3)}


@pytest.fixture(scope="module")
def layer():
    return sparse8.compress(*float_layer())


@pytest.fixture
def client(connect, server):
    return connect(server.url)


@pytest.fixture
def name(client, layer):
    return client.upload(f"client-{uuid4().hex}", layer)["name"]


def test_importing_it_loads_neither_numba_nor_the_library():
    code = "import sys, sparse8_client; print({'numba', 'sparse8'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_its_own_tables_agree_with_the_library():
    assert upload_sources.PYTORCH_FIELDS == PYTORCH_FIELDS
    extensions = {end: row.name for row in formats.FORMATS.values() for end in row.extensions}
    assert extensions == upload_sources.FORMATS


def test_every_kind_of_source_uploads_the_same_content(client, name, layer, tmp_path):
    path = tmp_path / "layer.safetensors"
    sparse8.save(layer, path)
    state = layer.to_state()
    twelve = tuple(state[field] for field in PYTORCH_FIELDS)
    for source in path, str(path), sparse8.Model([layer]), state:
        assert client.upload(name, source)["version"] == "1"
    assert client.upload(name, path.read_bytes(), format="safetensors")["version"] == "1"
    # The tuple has no place for the layer's defaults.
    for source in dict(zip(PYTORCH_FIELDS, twelve, strict=True)), twelve, (twelve, "class"):
        assert client.upload(name, source)["version"] == "2"


def test_narrow_indices_keep_their_width(client, name):
    weight = np.zeros((1, 1024), np.int8)
    weight[0, 800] = 5
    state = sparse8.SparseLinear.from_dense(weight, 1.0).to_state()
    client.upload(name, state | {"col_block_indices": np.array([-56], np.int8)})
    x = (np.arange(1024) == 800).astype(np.uint8)
    assert client.infer(name, x, input_scale=1.0, input_zero_point=0).tolist() == [5]


def test_answers_equal_the_librarys(client, name, layer):
    for x, parameters in [
        (X, {}),
        (X[0], {}),
        (X[:0], {}),
        (X.reshape(2, 3, 64), {"dynamic": "row"}),
        (np.asfortranarray(X)[::-2], {}),
        (X.astype(np.float16), {}),
        (X.astype(np.float64), {"activation": "relu"}),
        (X.astype(np.int8), PAIR | {"output_datatype": "INT32"}),
        (abs(X).astype(np.uint8), PAIR | {"output_scale": 0.1, "output_zero_point": 9}),
    ]:
        y = client.infer(name, x, **parameters)
        np.testing.assert_array_equal(y, layer(x, **parameters), strict=True)
        assert y.flags.writeable and y.flags.aligned
    for same in X.astype(">f4"), X.tolist():
        np.testing.assert_array_equal(client.infer(name, same), layer(X))


def test_named_inputs_get_named_outputs(client, name, layer):
    answer = client.infer(name, {"input": X}, outputs=["output"], dynamic="row")
    assert list(answer) == ["output"]
    np.testing.assert_array_equal(answer["output"], layer(X, dynamic="row"), strict=True)


def test_a_network_goes_up_whole_and_answers_by_name(client):
    model, feed = graphs.residual_mlp()
    network = sparse8.Network(graphs.read(model))
    name = client.upload(f"client-{uuid4().hex}", network)["name"]
    np.testing.assert_equal(client.infer(name, feed), network(feed))


def test_a_network_with_one_input_takes_a_bare_array(client):
    g = graphs.Builder()
    network = sparse8.Network(
        graphs.read(g.model(g.Tanh(g.qdq_product(g.paired(g.input(), 0.1, 9)))))
    )
    name, x = client.upload(f"client-{uuid4().hex}", network)["name"], graphs.samples()
    np.testing.assert_array_equal(client.infer(name, x), network(x), strict=True)


def test_bfloat16_is_sent_as_float32(client, name, layer):
    x = X.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(client.infer(name, x), layer(x.astype(np.float32)))


def test_the_key_comes_from_the_variable_unless_one_is_given(connect, monkeypatch):
    monkeypatch.setenv("SPARSE8_API_KEY", "secret\n")
    with running_server("--api-key", "secret") as server:
        assert connect(server.url).models() == []
        with pytest.raises(ServerError) as refusal:
            connect(server.url, api_key="").models()
    assert refusal.value.status == 401


def test_versions(client, name, layer):
    client.upload(name, sparse8.compress(*float_layer(10, 64)))
    latest = client.infer_with_details(name, X, output_scale=0.5, output_zero_point=7)
    assert (latest.version, latest.scale, latest.zero_point) == ("2", 0.5, 7)
    assert client.metadata(name)["outputs"][0]["shape"][-1] == 10
    np.testing.assert_array_equal(client.infer(name, X, version=1), layer(X))
    (first,) = formats.read(client.download(name, version=1), "safetensors")
    assert first.out_features == 48

    client.delete(name, version=2)
    assert [model["version"] for model in client.models() if model["name"] == name] == ["1"]
    client.delete(name)
    with pytest.raises(ServerError, match=name) as refusal:
        client.infer(name, X)
    assert refusal.value.status == 404


def test_an_error_carries_the_servers_message_and_code(client, name, layer):
    with pytest.raises(sparse8.Sparse8Error) as local:
        layer(X, activation="tanh")
    with pytest.raises(ServerError) as remote:
        client.infer(name, X, activation="tanh")
    assert str(remote.value) == str(local.value)
    assert (remote.value.status, remote.value.code) == (400, local.value.code)


def test_a_bad_version_or_name_deletes_nothing(client, name):
    for version in "", "..", 0, "1/..":
        with pytest.raises(ClientError, match="version is"):
            client.delete(name, version=version)
    for other in f"{name}?x", f"{name}#", f"x/../{name}", f"{name}\n":
        with pytest.raises(ClientError, match="name is"):
            client.delete(other)
    assert client.metadata(name)["name"] == name


def test_what_cannot_be_sent_is_explained(client):
    with pytest.raises(ClientError, match="of type complex128; it must be one of bool"):
        client.infer("any", [1j, 2])
    with pytest.raises(ClientError, match="each parameter a single value"):
        client.infer("any", X, input_scale=[1, 2])
    with pytest.raises(ClientError, match="of type ndarray; it must be a path"):
        client.upload("any", X)


def test_progress_follows_a_large_transfer_both_ways(connect, server, name, layer):
    seen = {"send": [], "receive": []}
    client = connect(server.url, progress=lambda way, *counts: seen[way].append(counts))
    x = activations(10_000)
    np.testing.assert_array_equal(client.infer(name, x), layer(x))
    for counts in seen.values():
        assert len(counts) > 1
        assert counts == sorted(counts)
        assert counts[-1][0] == counts[-1][1]


def test_concurrent_calls_each_get_their_own_answer(server, layer):
    async def ask():
        async with AsyncClient(server.url) as client:
            name = (await client.upload(f"client-{uuid4().hex}", layer))["name"]
            return await asyncio.gather(*(client.infer(name, row) for row in X))

    np.testing.assert_array_equal(asyncio.run(ask()), [layer(row) for row in X])
