import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import sparse8
from tests.compression.whole.models import encoder, features, mlp, normal, relative, run, tokens

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def files(cli, monkeypatch):
    monkeypatch.setattr("sparse8.compression.evaluate.judging.SECONDS_A_RACE", 0.01)
    onnx.save(mlp(), "mlp.onnx")
    onnx.save(encoder(), "encoder.onnx", save_as_external_data=True, location="encoder.data")
    np.save("x.npy", features(300))
    np.savez("tokens.npz", **tokens(400))


def test_a_scikit_learn_classifier_is_within_a_point_at_80_percent(cli, server):
    x, labels = load_digits(return_X_y=True)
    x, test, labels, truth = train_test_split(
        np.float32(x / 16), labels, test_size=0.3, random_state=0
    )
    classifier = MLPClassifier((256, 128), max_iter=60, random_state=0).fit(x, labels)
    onnx.save(to_onnx(classifier, x[:1]), "digits.onnx")
    np.savez("train.npz", X=x)
    np.save("test.npy", test)

    line = "compress digits.onnx --sparsity 0.8 --calibration train.npz -o small.safetensors"
    without_torch = (
        "import sys; sys.modules['torch'] = None; import sparse8_cli; sparse8_cli.main()"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", without_torch, *line.split()], text=True
    )
    assert "without 80.0% of the weights" in printed
    assert cli(f"upload digits small.safetensors --url {server.url}").status == 0
    assert cli(f"infer digits test.npy -o y.npz --url {server.url}").status == 0
    answers = np.load("y.npz")
    assert answers["output_probability"].shape == (540, 10)
    assert np.mean(answers["output_label"] == truth) >= classifier.score(test, truth) - 0.01 > 0.94


def test_labels_that_are_text_are_left_out(cli):
    x = features(200)
    classifier = MLPClassifier((32,), max_iter=5).fit(x, np.where(x[:, 0] > 0, "yes", "no"))
    onnx.save(to_onnx(classifier, x[:1]), "text.onnx")
    result = cli("compress text.onnx --sparsity 0 --calibration x.npy -o small.safetensors")
    assert "'output_label' is left out" in result.err
    assert relative(sparse8.load("small.safetensors")(x), classifier.predict_proba(x)) < 0.02


@pytest.mark.parametrize("name", ["small.safetensors", "small.onnx"])
def test_the_report_is_true_of_the_file(cli, name):
    report = cli(
        f"compress encoder.onnx --sparsity 0.5 --calibration tokens.npz -o {name} --json"
    ).json
    network, new = sparse8.load(name), tokens(400, seed=1)
    found, exact = network(new)["logits"], run(encoder(), new)[0]
    assert network.dynamic == "row"
    assert report["error"] == pytest.approx(relative(found, exact), rel=0.3)
    same = np.mean(found.argmax(1) == exact.argmax(1))
    assert report["outputs"]["logits"]["same_label"] == pytest.approx(same, abs=0.08)
    assert report["sparsity"] == pytest.approx(0.5, abs=0.01)
    assert (report["calibration_samples"], report["held_out_samples"]) == (320, 80)
    assert report["file_bytes"] == Path(name).stat().st_size
    assert 0 < report["onnxruntime_int8"]["outputs"]["logits"]["error"] < 0.2
    assert [speed["shape"][0] == 1 for speed in report["speed"]] == [True, False]
    assert report["layers"][-1]["sparsity"] == 0


@pytest.mark.parametrize("name", ["small.safetensors", "small.json"])
def test_a_chain_stays_a_chain(cli, name):
    np.savetxt("x.csv", features(300), delimiter=",")
    assert cli(f"compress mlp.onnx --sparsity 0.5 --calibration x.csv -o {name}").status == 0
    model, x = sparse8.load(name), features(50, seed=1)
    assert isinstance(model, sparse8.Model)
    assert relative(model(x), run(mlp(), {"x": x})[0]) < 0.15


def test_a_poor_result_is_called_poor(cli):
    np.save("x.npy", normal(300, 32))
    result = cli("compress mlp.onnx --sparsity 0.97 --calibration x.npy -o small.safetensors")
    assert "warning: the result is poor" in result.err
    assert "Try a lower --sparsity, --recover 10" in result.err
    assert "ONNX Runtime" in result.out


def test_a_slow_result_is_called_slow(cli, monkeypatch):
    monkeypatch.setattr(
        "sparse8.compression.evaluate.judging.medians", lambda *_: [0.02, 0.03, 0.01]
    )
    result = cli("compress mlp.onnx --sparsity 0 --calibration x.npy -o small.safetensors")
    assert "no faster than ONNX Runtime: 0.50x at 1x32" in result.err


def test_without_samples_it_says_what_the_figures_are_worth(cli):
    assert "on random inputs" in cli("compress encoder.onnx --sparsity 0.5 -o small.onnx").out


def test_recovery_shows_its_progress(cli):
    result = cli("compress mlp.onnx --calibration x.npy --recover 0.01 -o small.safetensors")
    assert "Recovering" in result.err
    assert "Recovery took" in result.out


def test_the_plot(cli):
    line = "compress mlp.onnx --sparsity 0 --calibration x.npy -o small.safetensors --plot"
    assert "90%, one-shot" in cli(line).out
    sweep = cli(f"{line} plot.svg --json").json["sweep"]
    assert sweep[0]["error"] < sweep[-1]["error"]
    assert "ONNX Runtime int8" in Path("plot.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("encoder.onnx --calibration x.npy", "the model takes 'input_ids', 'attention_mask'"),
        ("encoder.onnx --calibration tokens.npz -o small.json", "no chain"),
        ("mlp.onnx --calibration tokens.npz", "the model takes one array"),
        ("mlp.onnx --recover 1", "--recover needs samples"),
        ("mlp.onnx --max-error 0.1", "--max-error needs samples"),
        ("mlp.onnx --calibration x.npy --recover -1", "--recover is -1.0"),
        ("mlp.onnx --calibration x.npy --static", "--static is for single layers"),
        ("mlp.onnx --sparsity 0.5 --sparsity 0.6", "one --sparsity"),
        ("mlp.onnx --text empty.txt", "no tokenizer"),
        ("mlp.onnx -o mlp.onnx", "also an input"),
        ("encoder.onnx -o encoder.onnx", "also an input"),
        ("absent.onnx", "No such file"),
        ("x.npy --recover 1", "needs a whole model"),
        ("x.npy --text empty.txt", "is a file"),
        ("some/model", "give sample texts with --text"),
        ("some/model --text empty.txt", "it has no text"),
        ("some/model --text lines.txt", "pip install 'sparse8[torch]'"),
        ("/no/such/folder --text lines.txt", "neither a folder nor a hub id"),
    ],
)
def test_refusals(cli, monkeypatch, line, message):
    monkeypatch.setitem(sys.modules, "torch", None)
    Path("empty.txt").write_text("\n \n")
    Path("lines.txt").write_text("".join(f"text {at}\n" for at in range(30)))
    assert message in cli(f"compress -o small.safetensors {line}").error
    assert not list(Path().glob("small.*"))
