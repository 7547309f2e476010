"""`sparse8 inspect` and `sparse8 convert`."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import sparse8
from sparse8 import formats
from tests.formats.samples import FIXTURES, same_layers


@pytest.fixture(autouse=True)
def files(cli):
    shutil.copy(FIXTURES / "onnx/qdq.onnx", "mlp.onnx")
    diagonal = np.kron(np.eye(3, dtype=np.int8), np.ones((2, 4), np.int8))
    sparse8.save(sparse8.SparseLinear.from_dense(diagonal, 0.5, block=(2, 4)), "diagonal.json")


def lines(result):
    assert result.status == 0, result.err
    return [" ".join(line.split()) for line in result.out.splitlines()]


def test_the_table(cli):
    assert lines(cli("inspect diagonal.json"))[2:] == [
        "0 6 x 12 2x4 66.7% per tensor dynamic float -",
        "",
        "A chain with 1 layer, 66.7% sparse, 753 bytes.",
    ]
    assert lines(cli("inspect mlp.onnx --layer fc0"))[2:3] == [
        "fc0 16 x 16 1x4 0.0% per channel, asymmetric 0.02732, 143 0.0431, 0 bias, relu, clip"
    ]


def test_names_stay_text_and_a_layer_that_cannot_run_is_explained(cli):
    model = onnx.load("mlp.onnx")
    first, second = (node for node in model.graph.node if node.op_type == "MatMul")
    first.name, second.name = "[red]\x1b[2J", "turned\n"
    second.attribute.append(onnx.helper.make_attribute("transA", 1))
    onnx.save(model, "mlp.onnx")
    _, _, row, *_, reason, name = lines(cli("inspect mlp.onnx"))
    assert row.startswith(r"[red]\x1b[2J 16 x 16")
    assert reason.startswith("Not a layer, because transA is 1")
    assert name == r"turned\n"


def test_the_plot_shows_where_the_blocks_are(cli):
    assert "│█  │\n│ █ │\n│  █│" in cli("inspect diagonal.json --plot").out
    assert cli("inspect mlp.onnx --plot blocks.png").status == 0
    assert Path("blocks.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("format", formats.WRITABLE)
def test_convert(cli, format):
    chain = formats.read(Path("mlp.onnx").read_bytes(), "onnx")
    assert lines(cli(f"convert mlp.onnx out.{format}"))[0].startswith("Wrote 2 layers")
    assert same_layers(formats.read(Path(f"out.{format}").read_bytes(), format), chain)
    assert cli(f"convert mlp.onnx out.{format} --layer fc1").status == 0
    assert same_layers(formats.read(Path(f"out.{format}").read_bytes(), format), chain[1:])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert mlp.onnx out.pt", "json, safetensors, qcir"),
        ("convert mlp.onnx out.json --layer fc", "'fc0' [16, 16], 'fc1' [16, 16]"),
        ("convert . out.json", "is a folder; name a model's file in it"),
        ("convert diagonal.json ./diagonal.json", "input"),
        ("inspect mlp.onnx --plot diagonal.json", ".png, .svg or .pdf"),
        ("inspect mlp.onnx diagonal.json", "--plot"),
    ],
)
def test_a_refusal_is_one_line_and_touches_no_file(cli, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in cli(line).error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
