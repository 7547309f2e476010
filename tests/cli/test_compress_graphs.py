import json
import os
import re
import shlex
import signal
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
from tests.compression.models import (
    encoder,
    features,
    matrix,
    mlp,
    normal,
    relative,
    run,
    tokens,
)
from tests.compression.transformers import transformer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def files(cli, monkeypatch):
    monkeypatch.setattr("sparse8.compression.evaluate.baselines.SECONDS_A_TIMING", 0.01)
    onnx.save(mlp(), "mlp.onnx")
    onnx.save(encoder(), "encoder.onnx", save_as_external_data=True, location="encoder.data")
    np.save("x.npy", features(300))
    np.savez("tokens.npz", **tokens(400))


@pytest.fixture(scope="module")
def trained():
    x, labels = load_digits(return_X_y=True)
    x, test, labels, truth = train_test_split(
        np.float32(x / 16), labels, test_size=0.3, random_state=0
    )
    classifier = MLPClassifier((256, 128), max_iter=60, random_state=0).fit(x, labels)
    return classifier, x, test, truth


@pytest.fixture
def digits(trained):
    classifier, x, _, _ = trained
    onnx.save(to_onnx(classifier, x[:1]), "digits.onnx")
    np.save("train.npy", x)
    return trained


def test_a_scikit_learn_classifier_is_within_a_point_at_80_percent(cli, server, digits):
    classifier, x, test, truth = digits
    np.savez("train.npz", X=x)
    np.save("test.npy", test)

    line = "compress digits.onnx --sparsity 0.8 --calibration train.npz -o small.safetensors"
    without_torch = (
        "import sys; sys.modules['torch'] = None; import sparse8_cli; sparse8_cli.main()"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", without_torch, *line.split()], text=True
    )
    assert "80.0% sparse" in printed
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
    assert report["agreement"] == pytest.approx(same, abs=report["uncertainty"])
    assert report["measure"] == "same_label"
    assert report["sparsity"] == pytest.approx(0.5, abs=0.01)
    assert (report["calibration_samples"], report["held_out_samples"]) == (320, 80)
    assert report["file_bytes"] == Path(name).stat().st_size
    assert 0 < report["onnxruntime_int8"]["error"] < 0.2
    assert [speed["shape"][0] == 1 for speed in report["speed"]] == [True, False]
    assert report["layers"][-1]["sparsity"] == 0


@pytest.mark.parametrize("name", ["small.safetensors", "small.json"])
def test_a_chain_stays_a_chain(cli, name):
    np.savetxt("x.csv", features(300), delimiter=",")
    assert cli(f"compress mlp.onnx --sparsity 0.5 --calibration x.csv -o {name}").status == 0
    model, x = sparse8.load(name), features(50, seed=1)
    assert isinstance(model, sparse8.Model)
    assert relative(model(x), run(mlp(), {"x": x})[0]) < 0.15


def test_a_cascade_is_reported_with_its_costs(cli):
    onnx.save(transformer("classify", gain=0.3), "classifier.onnx")
    np.savez("tokens.npz", **tokens(1500))
    flags = "--calibration tokens.npz --min-agreement 0.975 --target avx2"
    result = cli(f"compress classifier.onnx {flags} -o small.safetensors")
    assert re.search(r"\d% of samples are close calls.* the mean time. --no-cascade", result.out)
    card = sparse8.load("small.safetensors").card
    assert card["options"] == {"min_agreement": 0.975, "target": "avx2"}
    assert 0 < card["report"]["cascade"]["close_calls"] < 0.5
    assert cli("inspect small.safetensors").status == 0


def test_a_poor_result_is_called_poor(cli):
    np.save("x.npy", normal(300, 32))
    result = cli("compress mlp.onnx --sparsity 0.97 --calibration x.npy -o small.safetensors")
    assert "warning: the result is poor" in result.err
    assert "--min-agreement finds" in result.err
    assert "ONNX Runtime" in result.out


def test_a_slow_result_is_called_slow_and_gets_no_advice_to_prune_more(cli, monkeypatch):
    monkeypatch.setattr(
        "sparse8.compression.evaluate.baselines.medians", lambda *_: [0.02, 0.03, 0.01]
    )
    result = cli("compress mlp.onnx --sparsity 0.1 --calibration x.npy -o small.safetensors")
    assert "0.50x ONNX Runtime's int8 at 1x32" in result.out
    assert "--" not in result.out + result.err


@pytest.mark.parametrize("flags", ["", "--calibration train.npy"])
def test_by_default_the_digits_classifier_stays_within_a_point(cli, digits, flags):
    classifier, _, test, truth = digits
    assert cli(f"compress digits.onnx {flags} -o small.safetensors").status == 0
    labels = sparse8.load("small.safetensors")(test)["output_label"]
    assert np.mean(labels == truth) >= classifier.score(test, truth) - 0.01 > 0.94


def test_the_verdict_comes_first_and_ends_with_a_command_that_prunes(cli):
    result = cli("compress encoder.onnx --calibration tokens.npz -o", "my model.safetensors")
    wrote, agreement, basis, speed, advice = result.out.splitlines()
    assert wrote.startswith("Wrote my model.safetensors: int8, not pruned")
    assert "of samples get the same label" in agreement
    assert "held-out samples. ONNX Runtime's int8 has" in basis
    assert speed.startswith("Speed")
    assert "warning" not in result.err
    words = shlex.split(advice.removeprefix("To prune it too: sparse8 "))
    report = cli("", *words, "--json").json
    assert (report["file"], report["floor"]) == ("my model.safetensors", 0.97)
    assert report["agreement"] >= 0.97


@pytest.fixture
def ctrl_c():
    """A job in a shell's background starts with it ignored, and so would its children."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def earlier():
    Path("small.safetensors").write_text("earlier work")
    before = set(Path().iterdir())
    yield "compress mlp.onnx --calibration x.npy --sparsity 0.9 -o small.safetensors"
    assert Path("small.safetensors").read_text() == "earlier work"
    assert set(Path().iterdir()) == before


def test_a_missed_floor_exits_1_and_writes_nothing(cli, earlier):
    result = cli(f"{earlier} --min-agreement 0.99 --json")
    assert (result.status, result.out) == (1, "")
    assert result.err.splitlines()[-1].startswith("error: the agreement is below the floor of 0.99")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_it_judges_writes_nothing(cli, earlier, ctrl_c, monkeypatch, stop):
    monkeypatch.setattr(
        "sparse8.compression.evaluate.baselines.medians", lambda *_: signal.raise_signal(stop)
    )
    assert cli(earlier).status == 130


def test_a_crash_while_it_plots_writes_nothing(cli, earlier, monkeypatch):
    monkeypatch.setattr("sparse8.compression.report.Peers.sweep", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli(f"{earlier} --plot")


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process at once")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_recovery_early_and_keeps_its_work(ctrl_c, stop):
    line = "compress mlp.onnx --calibration x.npy --sparsity 0.8 --recover 4 -o small.json --json"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "sparse8_cli", *line.split()], **pipes) as process:
        next(printed for printed in process.stderr if "Recovering" in printed)
        process.send_signal(stop)
        out, _ = process.communicate()
    assert process.returncode == 0
    assert json.loads(out)["recovery"]["interrupted"]
    assert sparse8.load("small.json").card["report"]["recovery"]["interrupted"]


def test_the_card_says_what_the_model_was_made_from_and_holds_no_path(cli):
    here = Path.cwd()
    line = f"compress {here}/mlp.onnx --calibration {here}/x.npy --sparsity 0.97 --json -o"
    report, card = cli(line, f"{here}/a.safetensors").json, sparse8.load("a.safetensors").card
    assert (card["source"], card["revision"]) == ("mlp.onnx", None)
    assert (card["options"], card["release"]) == ({"sparsity": 0.97}, sparse8.__version__)
    assert card["samples"]["count"] == 300
    assert card["report"].items() <= report.items()
    assert card["warnings"][0].startswith("the result is poor")
    assert here.name.encode() not in Path("a.safetensors").read_bytes()

    cli(line, "b.safetensors")
    assert Path("a.safetensors").read_bytes() == Path("b.safetensors").read_bytes()
    np.save("x.npy", features(300, seed=1))
    cli(line, "b.safetensors")
    assert sparse8.load("b.safetensors").card["samples"]["sha256"] != card["samples"]["sha256"]


def test_every_command_gives_one_sparsity_and_one_size(cli, server):
    np.save("x.npy", normal(2000, 32))
    onnx.save(mlp(first=np.tile(matrix(32, 16), 6), bias=np.tile(normal(16), 6)), "mlp.onnx")
    wrote = cli("compress mlp.onnx --calibration x.npy --sparsity 0.7 -o a.safetensors").out
    sparsity, size = re.search(r": ([\d.]+%) sparse, int8, (.+?) \(", wrote).groups()
    assert sparse8.load("a.safetensors").layers[0].out_features < 96  # neurons count too
    url = f"--url {server.url}"
    for line in "inspect a.safetensors", f"upload one a.safetensors {url}", f"inspect one {url}":
        printed = cli(line).out
        assert sparsity in printed and size in printed, printed
    assert size in cli(f"list {url}").out


def test_without_samples_it_says_what_the_figures_are_worth(cli):
    assert "on random inputs" in cli("compress encoder.onnx --sparsity 0.5 -o small.onnx").out


def test_recovery_shows_its_progress(cli):
    result = cli(
        "compress mlp.onnx --calibration x.npy --sparsity 0.8 --recover 0.01 -o small.safetensors"
    )
    assert "Recovering" in result.err
    assert "Recovery took" in result.out


def test_the_plot(cli):
    line = "compress mlp.onnx --sparsity 0 --calibration x.npy -o small.safetensors --plot"
    assert "90% sparse" in cli(line).out
    sweep = cli(f"{line} plot.svg --json").json["sweep"]
    assert sweep[0]["error"] < sweep[-1]["error"]
    assert "ONNX Runtime int8" in Path("plot.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("encoder.onnx --calibration x.npy", "the model takes 'input_ids', 'attention_mask'"),
        ("encoder.onnx --calibration tokens.npz -o small.json", "no chain"),
        ("mlp.onnx --calibration tokens.npz", "say which is the input with --array"),
        ("mlp.onnx --recover 1", "--recover needs samples"),
        ("mlp.onnx --max-error 0.1", "--max-error needs samples"),
        ("mlp.onnx --calibration x.npy --recover -1", "--recover is -1.0"),
        ("mlp.onnx --layer first", "--layer is for single layers"),
        ("mlp.onnx --sparsity 0.5 --sparsity 0.6", "given 2 times for 3 layers"),
        ("mlp.onnx --text empty.txt", "no tokenizer"),
        ("mlp.onnx -o mlp.onnx", "also an input"),
        ("encoder.onnx -o encoder.onnx", "also an input"),
        ("absent.onnx", "No such file"),
        ("x.npy --recover 1", "--recover needs samples"),
        ("x.npy --text empty.txt", "is a file"),
        ("some/model --sparsity 0.5", "give sample texts with --text"),
        ("some/model --text absent.txt", "No such file"),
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
