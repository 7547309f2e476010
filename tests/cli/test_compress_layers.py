from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import sparse8
from tests.compression.samples import activations, float_layer, real_weights, relative_error

WEIGHT, BIAS = float_layer(96, 64)
ONE = "compress model.safetensors --layer ffn.lin1 -o out.safetensors"
CHAIN = f"{ONE} --layer ffn.lin2 --activation relu --calibration x.npy"


@pytest.fixture(autouse=True)
def files(cli, monkeypatch):
    monkeypatch.setattr("sparse8.compression.evaluate.baselines.SECONDS_A_TIMING", 0.01)
    second = dict(zip(["ffn.lin2.weight", "ffn.lin2.bias"], float_layer(64, 96), strict=True))
    save_file({"ffn.lin1.weight": WEIGHT, "ffn.lin1.bias": BIAS} | second, "model.safetensors")
    np.save("x.npy", activations())


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_the_report_describes_the_file(cli):
    report = cli(f"{ONE} --sparsity 0.75 --calibration x.npy --json").json
    (about,), (layer,) = report["layers"], sparse8.load("out.safetensors").layers
    x = activations(seed=9)
    error = relative_error(layer(x), x @ WEIGHT.T + BIAS)
    assert report["error"] == pytest.approx(error, rel=0.15)
    assert about["sparsity"] == layer.sparsity == 0.75
    assert (report["calibration_samples"], report["held_out_samples"]) == (800, 200)
    assert report["file_bytes"] == Path("out.safetensors").stat().st_size
    assert [timing["shape"] for timing in report["speed"]] == [[1, 64], [64, 64]]


def test_the_table_says_what_the_errors_were_measured_on(cli):
    assert "on random inputs" in cli(ONE).out
    result = cli(f"{CHAIN} --sparsity 0.8 --verbose")
    assert "on 200 held-out samples" in result.out
    assert "ffn.lin1 + relu" in result.out
    assert "Pruning to 80%" in result.err


def test_a_static_chain_runs_from_bytes_to_bytes(cli):
    assert cli(f"{CHAIN} --static --block 4x1").status == 0
    model = sparse8.load("out.safetensors")
    assert [layer.to_state().get("activation") for layer in model.layers] == ["relu", None]
    assert model.layers[1].block == (4, 1)
    assert model(np.zeros((2, 64), np.uint8)).dtype == np.uint8


def test_max_error_prunes_up_to_it(cli):
    assert 0.18 < cli(f"{ONE} --calibration x.npy --max-error 0.2 --json").json["error"] <= 0.2


@pytest.mark.parametrize("flags", ["--transposed", "--bias b.npy"])
def test_a_half_precision_npy_stored_in_out(cli, flags):
    np.save("w.npy", WEIGHT.T.astype(np.float16))
    np.save("b.npy", BIAS)
    assert "read as stored [in, out]" in cli(f"compress w.npy --sparsity 0 -o w.json {flags}").out
    assert relative_error(real_weights(sparse8.load("w.json").layers[0]), WEIGHT) < 0.01


def test_by_default_a_pruned_layer_loses_nothing_more(cli):
    np.save("w.npy", WEIGHT * (np.arange(64) < 32))
    assert cli("compress w.npy -o w.json --json").json["layers"][0]["sparsity"] == 0.5


def test_plot(cli):
    sweep = cli(f"{ONE} --plot curves.png --json").json["sweep"]
    errors = [point["error"] for point in sweep]
    assert errors == sorted(set(errors))
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert f"{sweep[0]['agreement']:.3f} {'#' * 16}" in cli(f"{ONE} --plot").out


def test_a_name_from_the_file_stays_text(cli):
    save_file({"[/red]\x1b[2J.weight": WEIGHT}, "odd.safetensors")
    out = cli("compress odd.safetensors -o out.json --verbose").out
    assert r"[/red]\x1b[2J" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer ffn.lin3", "near matches are 'ffn.lin"),
        ("--calibration narrow.npy", "it must be [rows, 64]"),
        ("--calibration nan.npy", "calibration[0, 0] is nan"),
        ("--calibration few.npy", "10 distinct samples"),
        ("--calibration cut.npy", "as numpy.save writes it"),
        ("--calibration model.safetensors", "it must be a .npy, a .npz, or a CSV"),
        ("--calibration absent.npy", "absent.npy: No such file"),
        ("--static", "--static needs samples: give --calibration"),
        ("--sparsity 80", "sparsity is 80"),
        ("--sparsity 0.5 --max-error 0.1", "give only one"),
        ("--min-agreement 0.9", "--min-agreement needs samples"),
        ("--revision main", "is for a Hugging Face model"),
        ("--block 4", "such as 1x4"),
        ("--plot curves.doc", "must end in .png"),
        ("-o out.pt", "must be one of json, safetensors, qcir"),
        ("-o absent/out.json", "directory that does not exist"),
        ("-o model.safetensors", "also an input"),
        ("-o link.safetensors", "also an input"),
    ],
)
def test_a_refusal_is_one_line_and_touches_no_file(cli, flags, message):
    np.save("narrow.npy", activations(features=60))
    np.save("nan.npy", activations() * np.nan)
    np.save("few.npy", activations(10))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("link.safetensors").symlink_to("model.safetensors")
    Path("out.safetensors").write_text("earlier work")
    before = contents()
    assert message in cli(f"{ONE} {flags}").error
    assert contents() == before
