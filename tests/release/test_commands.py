"""The commands and flags of cli.md and compress.md, through the installed program."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import sparse8
from tests.release.harness import (
    ARRAYS,
    FIXTURES,
    PROGRAM,
    assert_answers_as,
    assert_holds,
    assert_same,
    output_of,
    recorded,
    run,
)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a line in a folder with a few fixtures, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "chain.json", tmp_path)
    for name in "int8", "float32":
        np.save(f"{name}.npy", ARRAYS[name])

    def command(line, **variables):
        result = run(PROGRAM, *line.split(), **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return command


def test_version_and_help(command):
    assert re.search(r"\d+\.\d+", command("--version"))
    assert "--calibration" in command("compress --help")


@pytest.mark.parametrize(("line", "status"), [("inspect absent.json", 1), ("inspect --nope", 2)])
def test_a_failure(line, status, tmp_path):
    result = run(PROGRAM, *line.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "")
    (message,) = result.stderr.splitlines()
    assert message.startswith("error:")


def test_inspect(command, tmp_path):
    drawn = command("inspect chain.json --plot")
    listed = command("inspect chain.json --layer 0 --plot blocks.png")
    assert {"13", "22"} <= set(re.findall(r"\d+", listed))
    assert len(drawn.splitlines()) > len(listed.splitlines()) + 1
    assert (tmp_path / "blocks.png").read_bytes().startswith(b"\x89PNG")


def test_convert(command):
    command("convert chain.json picked.safetensors --layer 0:relu --layer 1")
    assert_answers_as("chain", sparse8.load("picked.safetensors"))


def test_compress_a_chain(command):
    random = np.random.default_rng(0).standard_normal
    tensors = {"net.up.weight": random((24, 16), "f4"), "net.down.weight": random((8, 24), "f4")}
    save_file(tensors, "float.safetensors")
    np.save("x.npy", random((200, 16), "f4"))
    printed = command(
        "compress float.safetensors --layer up --layer down --activation relu --sparsity 0.5 "
        "--block 4x1 --calibration x.npy --static --no-transposed --json -o small.safetensors"
    )
    assert [layer["out_features"] for layer in json.loads(printed)["layers"]] == [24, 8]
    up, down = sparse8.load("small.safetensors").layers
    assert (up.defaults.activation, down.defaults.activation or "none") == ("relu", "none")
    for layer in up, down:
        assert (layer.block, layer.sparsity) == ((4, 1), pytest.approx(0.5, abs=0.02))
        assert layer.defaults.output_scale > 0


def test_compress_one_matrix(command, tmp_path):
    random = np.random.default_rng(0).standard_normal
    weight, bias, x = random((16, 16), "f4"), random(16, "f4"), random((200, 16), "f4")
    np.save("w.npy", weight)
    np.save("b.npy", bias)
    command("compress w.npy --transposed --bias b.npy --max-error 0.1 -o w.json --plot curve.svg")
    (layer,) = sparse8.load("w.json").layers
    expected = x @ weight + bias
    assert layer.sparsity > 0
    assert np.linalg.norm(layer(x) - expected) < 0.15 * np.linalg.norm(expected)
    assert "<svg" in (tmp_path / "curve.svg").read_text()


def test_upload_list_and_delete(command, guarded_by_flags):
    server = guarded_by_flags
    reach = f"--url {server.url} --api-key all-key --json"
    shutil.copy("chain.json", "chain.data")
    answer = json.loads(command(f"upload typed chain.data --format json --layer 0 {reach}"))
    assert_holds(answer, {"name": "typed", "version": "1"})
    assert_same(output_of(server.infer("typed", ARRAYS["int8"])), recorded("layer", "int8"))

    models = json.loads(command(f"list {reach}"))["models"]
    (model,) = (model for model in models if model["name"] == "typed")
    assert_holds(model, {"version": "1", "state": "READY"})
    assert json.loads(command(f"delete typed --version 1 {reach}"))
    assert server.http.get("/v2/models/typed").status_code == 404


def test_download(command, guarded_by_flags):
    url = guarded_by_flags.url
    command("download ffn", SPARSE8_URL=url, SPARSE8_API_KEY="all-key")
    assert_answers_as("chain", sparse8.load("ffn.safetensors"))
    assert json.loads(
        command(f"download ffn --version 2 -o a.qcir --url {url} --api-key all-key --json")
    )
    assert_answers_as("layer", sparse8.load("a.qcir"))


def test_infer_with_pairs(command, guarded_by_flags):
    pairs = {"input_scale": 0.02, "input_zero_point": 7}
    pairs |= {"output_scale": 0.05, "output_zero_point": 90}
    printed = command(
        "infer ffn int8.npy --version 2 --input-scale 0.02 --input-zero-point 7 "
        "--output-scale 0.05 --output-zero-point 90 --output-datatype INT8 --activation relu "
        f"--url {guarded_by_flags.url} --api-key infer-key --json"
    )
    y = recorded("bare", "int8", **pairs, output_datatype="INT8", activation="relu")
    answer = json.loads(printed)
    assert_holds(answer, {"name": "ffn", "version": "2", "dtype": "int8", "shape": [3, 13]})
    assert_holds(answer, {"scale": pytest.approx(0.05), "zero_point": 90, "data": y.tolist()})


def test_infer_dynamically(command, served):
    printed = command(
        "infer FfN float32.npy -o y.npy --dynamic row --preserve-sparsity --reduce-range "
        "--force-scale-power-of-two --activation relu --json",
        SPARSE8_URL=served.url,
    )
    choice = dict.fromkeys(("preserve_sparsity", "reduce_range", "force_scale_power_of_two"), True)
    assert json.loads(printed)["file"] == "y.npy"
    expected = recorded("bare", "float32", dynamic="row", activation="relu", **choice)
    assert_same(np.load("y.npy"), expected)
