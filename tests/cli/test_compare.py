import numpy as np
import onnx
import pytest

import sparse8
from tests.compression.models import encoder, features, matrix, mlp, relative, run, tokens


@pytest.fixture(autouse=True)
def files(cli, monkeypatch):
    monkeypatch.setattr("sparse8.compression.evaluate.baselines.SECONDS_A_TIMING", 0.01)
    onnx.save(mlp(), "mlp.onnx")
    np.save("x.npy", features(300))
    cli("compress mlp.onnx --calibration x.npy --sparsity 0.7 -o pruned.safetensors")


def test_a_float_graph_and_its_compressed_file_on_other_samples(cli):
    onnx.save(encoder(), "encoder.onnx")
    np.savez("fit.npz", **tokens(300))
    np.savez("other.npz", **(new := tokens(500, seed=1)))
    cli("compress encoder.onnx --calibration fit.npz --sparsity 0.8 -o small.onnx")
    found, exact = sparse8.load("small.onnx")(new)["logits"], run(encoder(), new)[0]
    report = cli("compare encoder.onnx small.onnx --calibration other.npz --json").json
    assert (report["measure"], report["samples"]) == ("same_label", 500)
    assert report["agreement"] == np.mean(found.argmax(1) == exact.argmax(1)) < 1
    assert report["error"] == pytest.approx(relative(found, exact), rel=0.01)


def test_a_staged_version_against_the_live_one(cli, server):
    cli("compress mlp.onnx -o plain.safetensors")
    url, x = f"--url {server.url}", features(300)
    for file in "plain", "pruned":
        assert cli(f"upload compared {file}.safetensors {url}").status == 0
    expected = relative(*(sparse8.load(f"{file}.safetensors")(x) for file in ("pruned", "plain")))
    report = cli(f"compare compared:1 compared --calibration x.npy {url} --json").json
    assert report["agreement"] == pytest.approx(1 - expected)
    printed = cli(f"compare compared pruned.safetensors --calibration x.npy {url}").out
    assert "100.0% (+/- 0.0)" in printed


def test_a_checkpoint_is_a_float_source(cli):
    np.save("w.npy", matrix(8, 32))
    cli("compress w.npy -o w.json")
    assert 0.98 < cli("compare w.npy w.json --calibration x.npy --json").json["agreement"] < 1


def test_columns_are_matched_by_name(cli):
    names = np.array([f"c{at}" for at in range(32)])
    for file, order in ("x.csv", slice(None)), ("turned.csv", slice(None, None, -1)):
        np.savetxt(
            file, features(300)[:, order], "%.6g", ",", header=",".join(names[order]), comments=""
        )
    cli("compress mlp.onnx --calibration x.csv --sparsity 0.5 -o named.safetensors")
    assert sparse8.load("named.safetensors").metadata.columns == tuple(names)
    line = "compare mlp.onnx named.safetensors --json --calibration"
    assert cli(f"{line} turned.csv").json == cli(f"{line} x.csv").json


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mlp.onnx pruned.safetensors", "needs samples"),
        ("mlp.onnx pruned.safetensors --text lines.txt", "needs a tokenizer"),
        ("mlp.onnx ./absent.safetensors --calibration x.npy", "no file or folder"),
        ("mlp.onnx w.npy --calibration x.npy", "shapes [20] and [8]"),
    ],
)
def test_refusals(cli, tmp_path, line, message):
    np.save("w.npy", matrix(8, 32))
    (tmp_path / "lines.txt").write_text("one text\nanother text\n")
    result = cli(f"compare {line}")
    assert result.status != 0
    assert message in result.err.splitlines()[-1]


def test_a_chain_keeps_its_measure_and_a_fixed_batch_loses_no_sample(cli):
    cli("compress mlp.onnx --task classify -o plain.safetensors")
    line = "--calibration x.npy --json"
    assert (
        cli(f"compare pruned.safetensors plain.safetensors {line}").json["measure"] == "same_label"
    )
    onnx.save(fixed := encoder(), "free.onnx")
    for each in *fixed.graph.input, *fixed.graph.output:
        each.type.tensor_type.shape.dim[0].dim_value = 8
    onnx.save(fixed, "fixed.onnx")
    np.savez("ids.npz", **tokens(21))
    report = cli("compare free.onnx fixed.onnx --calibration ids.npz --json").json
    assert (report["samples"], report["agreement"]) == (21, 1)
