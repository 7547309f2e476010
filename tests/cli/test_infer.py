"""`sparse8 infer` on each kind of data file, with a local file and a served model."""

from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest

import sparse8
from tests.compression.samples import activations, float_layer

X = activations(5)
WHOLE = np.random.default_rng(0).integers(0, 256, X.shape)
PAIR = {"input_scale": 0.5, "input_zero_point": 3}
PAIR_FLAGS = "--input-scale 0.5 --input-zero-point 3"


@pytest.fixture
def layer(cli):
    layer = sparse8.compress(*float_layer())
    sparse8.save(layer, "layer.safetensors")
    np.save("x.npy", X)
    return layer


@pytest.fixture(params=["local", "served"])
def model(request, cli, layer, monkeypatch):
    if request.param == "local":
        return "layer.safetensors"
    monkeypatch.setenv("SPARSE8_URL", request.getfixturevalue("server").url)
    return cli(f"upload cli-{uuid4().hex} layer.safetensors --json").json["name"]


def test_every_kind_of_file_in_and_out(cli, layer, model):
    np.savez("x.npz", X)
    np.savetxt("x.csv", X, delimiter=",")
    lines = ["Samples", "", ";".join(f"f{column}" for column in range(64))]
    lines += [";".join(map(str, row)).replace(".", ",") for row in X]
    Path("sheet.csv").write_text("\r\n".join(lines), "utf-8-sig")
    for data in "x.npy", "x.npz", "x.csv", "sheet.csv":
        assert cli(f"infer {model} {data} --json").json["data"] == layer(X).tolist()
    for output in "y.npy", "y.npz", "y.csv":
        assert cli(f"infer {model} x.npy -o {output}").out.startswith(f"Wrote {output}: float32")
    for y in np.load("y.npy"), np.load("y.npz")["output"], np.loadtxt("y.csv", "f4", delimiter=","):
        np.testing.assert_array_equal(y, layer(X), strict=True)


def test_an_8_bit_output_comes_with_its_pair(cli, layer, model):
    flags = "--output-scale 0.25 --output-zero-point -3 --output-datatype int8"
    answer = cli(f"infer {model} x.npy --json {flags}").json
    y = layer(X, output_scale=0.25, output_zero_point=-3, output_datatype="INT8")
    assert (answer["scale"], answer["zero_point"], answer["data"]) == (0.25, -3, y.tolist())


@pytest.mark.parametrize("data", ["whole.csv", "whole.npy"])
def test_whole_numbers_are_real_values_unless_a_pair_casts_doubt(cli, layer, model, data):
    np.savetxt("whole.csv", WHOLE, "%d", ",")
    np.save("whole.npy", WHOLE)
    line = f"infer {model} {data} --json"
    assert cli(line).json["data"] == layer(np.float32(WHOLE)).tolist()
    assert "--input-datatype UINT8" in cli(f"{line} {PAIR_FLAGS}").error
    for datatype, dtype in ("uint8", np.uint8), ("fp32", np.float32):
        answer = cli(f"{line} {PAIR_FLAGS} --input-datatype {datatype}").json
        assert answer["data"] == layer(dtype(WHOLE), **PAIR).tolist()
    assert "from -128 to 127" in cli(f"{line} {PAIR_FLAGS} --input-datatype int8").error


def test_the_flags_settle_what_a_csv_leaves_open(cli, layer):
    table = np.vstack([np.arange(65) + 400, np.column_stack([X, [1, 0, 0, 1, 1]])])
    np.savetxt("x.csv", table, delimiter=",")
    line = "infer layer.safetensors x.csv --json"
    assert "--header or --no-header" in cli(line).error
    assert "--skip-column" in cli(f"{line} --header").error
    assert cli(f"{line} --header --skip-column 65").json["data"] == layer(X).tolist()


def test_an_output_of_another_extension_is_not_binary_in_silence(cli, layer):
    assert "'y.txt' is in NumPy's binary" in cli("infer layer.safetensors x.npy -o y.txt").err
    np.testing.assert_array_equal(np.load("y.txt"), layer(X))


def test_which_array_is_the_input_is_asked(cli, layer):
    np.savez("x.npz", x=X, y=np.arange(5))
    assert "--array" in cli("infer layer.safetensors x.npz").error
    assert cli("infer layer.safetensors x.npz --array x --json").json["data"] == layer(X).tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-scale 1", "--input-scale is 1.0 but --input-zero-point is absent"),
        (f"{PAIR_FLAGS} --dynamic row", "--dynamic is 'row', which has no effect"),
        ("--output-name logits", "--output-name is for a network"),
        ("-o x.npy", "also an input"),
    ],
)
def test_errors_name_flags(cli, model, flags, message):
    assert message in cli(f"infer {model} x.npy {flags}").error


def test_a_name_that_is_a_file_too(cli, layer, server):
    name = f"{uuid4().hex}.json"
    sparse8.save(layer, name)
    line = f"{name} x.npy --json --url {server.url}"
    assert cli(f"infer {line}").json["version"] is None
    cli(f"upload {name} {name} --url {server.url}")
    served = cli(f"infer {line}")
    assert served.json["version"] == "1"
    assert f"for the file, write ./{name}" in served.err
    assert cli(f"infer ./{line}").json["version"] is None
    assert "there is no file 'no-" in cli(f"infer no-{line}").error
    assert "also an input" in cli(f"infer ./{name} x.npy -o {name}").error
