"""The files that `compress` and `inspect` read, other than PyTorch's own."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from safetensors.numpy import save_file

import sparse8
from tests.compression.samples import activations, float_layer, real_weights, relative_error

WEIGHT, BIAS = float_layer(12, 16)
SECOND, _ = float_layer(8, 12, seed=1)
X = activations(200, 16)
CHAIN = "compress m.safetensors --layer 0:relu --layer 2 -o out.json"


@pytest.fixture(autouse=True)
def files(cli):
    save_file({"0.weight": WEIGHT, "0.bias": BIAS, "2.weight": SECOND}, "m.safetensors")


def test_a_batch_norm_is_folded_and_reported(cli):
    gain, shift, mean, variance = np.random.default_rng(0).uniform(0.5, 2, (4, 12)).astype("f4")
    norm = {"1.weight": gain, "1.bias": shift, "1.running_mean": mean, "1.running_var": variance}
    save_file({"0.weight": WEIGHT, "0.bias": BIAS, "3.weight": SECOND} | norm, "m.safetensors")
    line = "compress m.safetensors --layer 0 --layer 3 --activation relu --sparsity 0 -o out.json"
    assert "--norm-eps" in cli(line).error
    result = cli(f"{line} --norm-eps 0.5")
    assert "The batch norm 1 is folded into 0" in result.out
    assert "warning" not in result.err
    hidden = (X @ WEIGHT.T + BIAS - mean) / np.sqrt(variance + 0.5) * gain + shift
    assert relative_error(sparse8.load("out.json")(X), hidden.clip(0) @ SECOND.T) < 0.02


def test_each_layer_takes_its_own_sparsity_and_activation(cli):
    layers = cli(f"{CHAIN} --sparsity 0.25 --sparsity 0.5 --json").json["layers"]
    found = [(layer["sparsity"], layer["activation"]) for layer in layers]
    assert found == [(0.25, "relu"), (0.5, "none")]
    assert "--sparsity is given 3 times for 2 layers" in cli(CHAIN + " --sparsity 0.5" * 3).error


def test_a_result_that_is_poor_is_warned_of(cli):
    assert "warning: the result is poor" in cli(f"{CHAIN} --sparsity 0.9").err
    assert "warning" not in cli(f"{CHAIN} --sparsity 0").err


def test_an_outlier_row_leaves_the_others_as_they_were(cli):
    cli(f"{CHAIN} --sparsity 0")
    model = sparse8.load("out.json")
    np.testing.assert_array_equal(model(np.vstack([X, X[:1] * 1e4]))[:-1], model(X))


def test_calibration_comes_as_npz_or_csv(cli):
    def compressed(name):
        assert cli(f"{CHAIN} --sparsity 0.5 --calibration {name}").status == 0
        return json.loads(Path("out.json").read_text())["layers"]

    np.save("x.npy", X)
    np.savez_compressed("x.npz", samples=X)
    names = ",".join(f"x{column}" for column in range(16))
    np.savetxt("bare.csv", X, "%.9g", ",")
    np.savetxt("named.csv", X, "%.9g", ",", header=names, comments="")
    sheet = Path("named.csv").read_text().replace(",", ";").replace(".", ",")
    Path("sheet.csv").write_text(f"Samples\n\n{sheet}{';' * 15}\n", "utf-8-sig", newline="\r\n")
    expected = compressed("x.npy")
    for name in "x.npz", "bare.csv", "named.csv", "sheet.csv":
        assert compressed(name) == expected, name
    assert sparse8.load("out.json").metadata.columns == tuple(names.split(","))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipys_npz(cli, layout):
    weight = np.triu(WEIGHT, -2)
    scipy.sparse.save_npz("w.npz", scipy.sparse.coo_array(weight).asformat(layout))
    assert cli("compress w.npz --sparsity 0 -o out.json").status == 0
    np.testing.assert_allclose(real_weights(sparse8.load("out.json").layers[0]), weight, atol=0.004)


@pytest.mark.parametrize("form", ["dense", "bitmask", "2:4"])
def test_compressed_tensors_int8_keeps_its_numbers(cli, form):
    mask = np.tile([True, False, False, True], (12, 4))
    weight = np.random.default_rng(0).integers(1, 100, (12, 16), np.int8) * mask
    scales = np.linspace(0.01, 0.02, 12, dtype=np.float16)[:, None]
    bits = np.packbits(mask, axis=1, bitorder="little")
    stored = {
        "dense": {"fc.weight": weight},
        "bitmask": {
            "fc.weight.shape": np.array([12, 16]),
            "fc.weight.compressed": weight[mask],
            "fc.weight.bitmask": bits,
            "fc.weight.row_offsets": np.arange(12) * 8,
        },
        "2:4": {
            "fc.shape": np.array([[12], [16]]),
            "fc.compressed": weight[mask].reshape(12, 8),
            "fc.bitmask": bits,
        },
    }[form]
    save_file(stored | {"fc.weight_scale": scales, "fc.bias": BIAS}, "q.safetensors")
    assert cli("compress q.safetensors --sparsity 0 -o out.json").status == 0
    model = sparse8.load("out.json")
    np.testing.assert_array_equal(model.layers[0].to_dense(), weight)
    assert relative_error(model(X), X @ (weight * scales.astype("f4")).T + BIAS) < 0.02
    (listed,) = cli("inspect q.safetensors --json").json["layers"]
    assert listed == {"name": "fc", "shape": [12, 16], "dtype": "int8", "zeros": 0.5}


@pytest.fixture
def folder():
    Path("hub").mkdir()
    places = {"fc.weight": "model-00001-of-00002", "fc.bias": "model-00002-of-00002"}
    places = {key: f"{stem}.safetensors" for key, stem in places.items()}
    for (key, name), array in zip(places.items(), (WEIGHT, BIAS), strict=True):
        save_file({key: array}, Path("hub", name))
    Path("hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    "path", ["hub", "hub/model.safetensors.index.json", "hub/model-00001-of-00002.safetensors"]
)
def test_a_layer_may_span_shards(cli, folder, path):
    assert cli(f"compress {path} --layer fc --sparsity 0 -o out.json").status == 0
    assert relative_error(sparse8.load("out.json")(X / 100), X / 100 @ WEIGHT.T + BIAS) < 0.01
    assert [layer["name"] for layer in cli(f"inspect {path} --json").json["layers"]] == ["fc"]
    shard = "hub/model-00002-of-00002.safetensors"
    assert "also an input" in cli(f"compress {path} --layer fc -o {shard}").error


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("adapter_config.json", "{}", "holds an adapter"),
        ("model-00002-of-00002.safetensors", "version https://git-lfs.github.com", "git lfs pull"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../m.safetensors"}}', "beside it"),
    ],
)
def test_a_folder_that_lacks_its_model_says_why(cli, folder, name, text, message):
    Path("hub", name).write_text(text)
    assert message in cli("compress hub --layer fc -o out.json").error


def test_inspect_lists_a_float_checkpoint(cli):
    report = cli("inspect m.safetensors --json").json
    assert report["kind"] == "checkpoint"
    assert [(each["name"], each["shape"]) for each in report["layers"]] == [
        ("0", [12, 16]),
        ("2", [8, 12]),
    ]
    assert "A checkpoint of 1 layer, with 96 weights" in cli("inspect m.safetensors --layer 2").out
