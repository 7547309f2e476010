"""The commands on a network with two inputs and two outputs."""

from pathlib import Path
from uuid import uuid4

import numpy as np
import onnx
import pytest

import sparse8
from tests.formats import graphs
from tests.formats.samples import FIXTURES

MODEL, FEED = graphs.residual_mlp()
OUTPUTS = [output.name for output in MODEL.graph.output]
EXPECTED = dict(zip(OUTPUTS, graphs.by_onnx_runtime(MODEL, FEED), strict=True))
CHAIN = FIXTURES / "version_1.safetensors"


@pytest.fixture(autouse=True)
def files(cli):
    onnx.save(MODEL, "net.onnx")
    np.savez("x.npz", **FEED)


@pytest.fixture
def served(cli, server, monkeypatch):
    monkeypatch.setenv("SPARSE8_URL", server.url)
    return cli(f"upload cli-{uuid4().hex} net.onnx --json").json["name"]


@pytest.fixture(params=["local", "served"])
def model(request):
    return "net.onnx" if request.param == "local" else request.getfixturevalue("served")


def check(outputs):
    assert list(outputs) == OUTPUTS
    for name, expected in EXPECTED.items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5, strict=True)


def test_inspect_lists_the_ports_and_the_layers(cli):
    report = cli("inspect net.onnx --json").json
    assert report["kind"] == "network"
    assert report["inputs"] == [
        {"name": name, "dtype": "float32", "shape": [None, 8], "free_dimensions": ["rows"]}
        for name in FEED
    ]
    assert [layer["name"] for layer in report["layers"]] == list(sparse8.load("net.onnx").layers)
    assert [layer["activation"] for layer in report["layers"]] == ["relu", None, None]
    assert "input skip: float32 [rows, 8]" in cli("inspect net.onnx").out
    cli("convert net.onnx net.safetensors")
    assert cli("inspect net.safetensors --json").json == report


def test_inspect_says_why_a_product_is_not_ours(cli):
    g = graphs.Builder()
    y = g.qdq_product(g.paired(g.input(), 0.05, 128), "ours")
    y = g.qdq_product(g.MatMul(y, g.weight(), name="floats"), "half")
    onnx.save(g.model(g.MatMul(y, g.Transpose(y), name="scores")), "mixed.onnx")
    text = cli("inspect mixed.onnx").out
    assert "A network with 1 layer, " in text
    assert "`sparse8 compress` quantizes float weights:\n  floats\n" in text
    assert "its input is not quantized, only its weight:\n  half\n" in text
    assert "both operands are computed:\n  scores\n" in text


def test_inspect_lists_what_can_be_picked_from_a_graph_that_is_no_network(cli):
    g = graphs.Builder()
    onnx.save(g.model(g.Tanh(g.qdq_product(g.input(), "half"))), "half.onnx")
    report = cli("inspect half.onnx --json").json
    assert [layer["name"] for layer in report["layers"]] == ["half"]
    assert "its input is not quantized" in report["obstacle"]


def test_a_profile_has_every_layer(cli):
    profile = cli("inspect net.onnx --profile --dim rows=5 --json").json["profile"]
    assert profile["shapes"] == {"x": [5, 8], "skip": [5, 8]}
    layers = [step["name"] for step in profile["steps"] if step["kind"] == "layer"]
    assert layers == list(sparse8.load("net.onnx").layers)
    assert all(step["seconds"] > 0 for step in profile["steps"])
    assert "onnxruntime" in cli("inspect net.onnx --profile").out
    profile = cli("inspect --profile --shape 3x16 --json", str(CHAIN)).json["profile"]
    assert [step["name"] for step in profile["steps"]] == ["0", "1"]


@pytest.mark.parametrize("flags", ["--shape 5x8", "--shape x=5,8", "--dim rows=5"])
def test_bench_runs_both_engines_at_the_shapes_given(cli, flags):
    found = cli(f"bench net.onnx --seconds 0 --json {flags}").json
    assert found["shapes"] == {"x": [5, 8], "skip": [5, 8]}
    assert found["speedup"] == found["seconds"]["onnxruntime"] / found["seconds"]["sparse8"]
    assert found["difference"] < 1e-5


def test_bench_takes_a_chain_that_onnx_runtime_cannot_open(cli):
    assert "input [1, 16], on 1 thread" in cli("bench --seconds 0", str(CHAIN)).out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench net.onnx --shape x=five", "must be like 8x128"),
        ("bench net.onnx --shape y=5x8", "'x', 'skip'"),
        ("bench net.onnx --shape x=5x9", "'x'"),
        ("bench net.onnx --shape x=5x8 --shape x=6x8", "twice"),
        ("bench net.onnx --dim batch=2", "'rows'"),
        ("bench net.onnx --dim rows=999999999999", "268"),
        ("bench net.onnx --seconds inf", "--seconds"),
        ("inspect net.onnx --shape 5x8", "--profile"),
        ("convert net.onnx net.json", "safetensors or onnx"),
    ],
)
def test_a_refusal_names_its_cause(cli, line, message):
    assert message in cli(line).error


@pytest.mark.parametrize("target", ["copy.safetensors", "copy.onnx"])
def test_convert_brings_external_data_along(cli, target):
    Path("split").mkdir()
    split = onnx.load("net.onnx")
    onnx.save(split, "split/net.onnx", save_as_external_data=True, size_threshold=64)
    assert len(list(Path("split").iterdir())) == 2
    assert cli("inspect split/net.onnx --json").json == cli("inspect net.onnx --json").json
    assert "a network of 3 layers" in cli(f"convert split/net.onnx {target}").out
    check(sparse8.load(target)(FEED))


def test_infer_reads_and_writes_npz(cli, model):
    assert cli(f"infer {model} x.npz -o y.npz").status == 0
    check(dict(np.load("y.npz")))
    answer = cli(f"infer {model} x.npz --json --dynamic row --output-name {OUTPUTS[1]}").json
    expected = sparse8.load("net.onnx")(FEED, dynamic="row")[OUTPUTS[1]]
    assert answer["outputs"] == {
        OUTPUTS[1]: {"dtype": "float32", "shape": [32, 3], "data": expected.tolist()}
    }


def test_infer_explains_what_a_network_cannot_take(cli, model):
    np.savez("half.npz", x=FEED["x"])
    assert "'skip'" in cli(f"infer {model} half.npz").error
    assert ".npz" in cli(f"infer {model} x.npz -o y.npy").error
    assert "--activation is for a chain" in cli(f"infer {model} x.npz --activation relu").error
    assert "'nothing' is unknown" in cli(f"infer {model} x.npz --output-name nothing").error


def test_upload_and_download(cli, served):
    printed = cli(f"upload {served} net.onnx").out
    assert "a network with 3 layers" in printed
    assert "input skip: FP32 [-1, 8]" in printed
    for file in "copy.safetensors", "copy.onnx":
        assert cli(f"download {served} -o {file}").status == 0
        check(sparse8.load(file)(FEED))
    assert "safetensors or onnx" in cli(f"download {served} -o copy.json").error
