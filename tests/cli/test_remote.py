import re
import shutil
import socket
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest

import sparse8
from tests.compression.samples import activations, float_layer, relative_error
from tests.formats.samples import FIXTURES
from tests.servers import running_server

X = activations(3)


@pytest.fixture
def name(cli, server, monkeypatch):
    """The name of a model just uploaded from `layer.safetensors`."""
    monkeypatch.setenv("SPARSE8_URL", server.url)
    name = f"cli-{uuid4().hex}"
    np.save("x.npy", X)
    sparse8.save(sparse8.compress(*float_layer()), "layer.safetensors")
    assert cli(f"upload {name} layer.safetensors --json").json["version"] == "1"
    return name


def test_from_float_weights_to_an_answer_in_three_commands(cli, name):
    weight, _ = float_layer()
    np.save("w.npy", weight)
    np.save("samples.npy", activations(seed=3))
    cli("compress w.npy --sparsity 0.5 --calibration samples.npy -o ffn.safetensors")
    assert "48 x 64, 50.0% sparse" in cli(f"upload {name} ffn.safetensors").out
    assert f"float32 [3, 48] from {name} version 2" in cli(f"infer {name} x.npy -o y.npy").out
    np.testing.assert_array_equal(np.load("y.npy"), sparse8.load("ffn.safetensors")(X))
    assert relative_error(np.load("y.npy"), X @ weight.T) < 0.2


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"dynamic": "row", "activation": "gelu"},
        {"preserve_sparsity": True},
        {"force_scale_power_of_two": True},
        {"reduce_range": True},
        {"input_scale": 0.25, "input_zero_point": 0, "output_datatype": "INT32"},
        {"output_scale": 0.25, "output_zero_point": -3, "output_datatype": "INT8"},
    ],
)
def test_flags_are_the_parameters_of_the_call(cli, name, parameters):
    flags = [f"--{k.replace('_', '-')}={v}".removesuffix("=True") for k, v in parameters.items()]
    answer = cli(f"infer {name} x.npy --json", *flags).json
    expected = sparse8.load("layer.safetensors")(X, **parameters)
    assert (answer["dtype"], answer["data"]) == (expected.dtype.name, expected.tolist())
    assert answer.get("zero_point") == parameters.get("output_zero_point")


def test_promote_and_a_change_of_outputs(cli, name):
    sparse8.save(sparse8.compress(np.ones((3, X.shape[-1]), np.float32)), "narrow.json")
    change = f"warning: this changes the inputs or outputs of {name}: the output 'output' was"
    assert change in cli(f"upload {name} narrow.json").err
    back = cli(f"promote {name}:1 {name} --force")
    assert back.out == f"{name} is at version 3, which equals {name}:1\n"
    assert f"{change} FP32 [-1, 3]" in back.err
    assert cli(f"promote {name} {name}.copy --json").json["changes"] == []
    rows = [row.split() for row in cli("list").out.splitlines() if row.startswith(f"{name} ")]
    assert [(row[1], row[-1]) for row in rows] == [("1", "no"), ("2", "no"), ("3", "yes")]
    assert rows[0][3:5] == rows[2][3:5] != rows[1][3:5]
    assert rows[2][-2] == "yes"


@pytest.mark.parametrize("line", ["inspect {}", "convert {} out.json", "upload NAME.new {}"])
def test_each_command_warns_of_what_a_file_cannot_show(cli, name, line):
    shutil.copy(FIXTURES / "samples/pytorch/fbgemm_state_dict.pt", "dict.pt")
    result = cli(line.format("dict.pt").replace("NAME", name))
    assert result.status == 0
    assert re.fullmatch(r"warning: .* exactly: input -> .* -> output\. .*:relu.*\n", result.err)


def test_list_and_delete(cli, name):
    def versions():
        return [m["version"] for m in cli("list --json").json["models"] if m["name"] == name]

    for seed in 1, 2:
        sparse8.save(sparse8.compress(*float_layer(seed=seed)), "next.json")
        cli(f"upload {name} next.json")
    assert cli("list").out.count(name) == 3
    assert cli(f"delete {name} --version 2").out == f"Deleted version 2 of {name}\n"
    assert versions() == ["1", "3"]
    assert cli(f"delete {name} --json").json["deleted"]
    assert versions() == []


@pytest.mark.parametrize("file", ["copy.safetensors", "copy.json", "copy.qcir"])
def test_download(cli, name, file):
    assert cli(f"download {name} -o {file} --json").json["bytes"] == Path(file).stat().st_size
    np.testing.assert_array_equal(sparse8.load(file)(X), sparse8.load("layer.safetensors")(X))


def test_download_replaces_only_a_file_that_was_named(cli, name):
    assert cli(f"download {name}").status == 0
    assert f"{name}.safetensors exists" in cli(f"download {name}").error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("infer nobody x.npy -o y.npy", "'nobody'; `sparse8 list` shows"),
        ("infer NAME x.npy -o y.npy --input-scale 1", "--input-zero-point"),
        ("infer NAME x.npy -o x.npy", "also an input"),
        ("infer NAME layer.safetensors", "it must be a .npy, a .npz, or a CSV"),
        ("download nobody -o y.json", "nobody"),
        ("upload NAME x.npy", "has the extension '.npy'"),
        ("upload NAME layer.safetensors --layer absent", "--layer is 'absent'"),
        ("delete NAME --version 0", "--version is 0"),
        ("promote NAME:9 other", "no version 9"),
        ("promote NAME:latest other", "a name and a number"),
        ("promote NAME ../other", "1 to 128 of"),
        ("list --url localhost", "it must be like http://"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(cli, name, line, message):
    assert message in cli(line.replace("NAME", name)).error
    assert sorted(path.name for path in Path().iterdir()) == ["layer.safetensors", "x.npy"]
    np.testing.assert_array_equal(np.load("x.npy"), X)


def test_a_server_that_is_down(cli):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert f"no answer from {url}" in cli(f"list --url {url}").error


def test_the_key_comes_from_a_flag_or_a_variable(cli, monkeypatch):
    with running_server("--api-key", "secret") as server:
        listing = f"list --json --url {server.url}"
        assert "needs a key; give a valid key in SPARSE8_API_KEY or --api-key" in cli(listing).error
        assert (
            "not one of this server's; give a valid key" in cli(f"{listing} --api-key wrong").error
        )
        # The server refuses before it reads the body, and its answer must still arrive.
        Path("large.json").write_bytes(bytes(30_000_000))
        assert "key" in cli(f"upload a large.json --url {server.url}").error
        assert cli(f"{listing} --api-key secret").json == {"models": []}
        monkeypatch.setenv("SPARSE8_API_KEY", "secret\n")
        assert cli(listing).json == {"models": []}


def test_only_a_large_transfer_shows_progress_and_only_on_a_terminal(cli, name, monkeypatch):
    np.save("large.npy", np.ones((20_000, 64), np.float32))
    assert cli(f"infer {name} large.npy -o y.npy").err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "Sending" in cli(f"infer {name} large.npy -o y.npy").err
    assert "Sending" not in cli(f"infer {name} x.npy -o y.npy").err
