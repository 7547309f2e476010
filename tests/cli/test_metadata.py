"""Column names, class names and the model card, for a file and for a served model."""

from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest

import sparse8
from sparse8 import formats
from sparse8.spec import ChainState, LayerState, Metadata
from sparse8_client import Client, ServerWarning
from tests.layers import random_state

X = np.random.default_rng(0).normal(size=(5, 4)).astype("f4")
COLUMNS, LABELS = ("age", "income", "rooms", "score"), ("no", "yes")
CARD = {
    "source": "org/\x1b[2Jmodel",
    "report": {"summary": "It agrees.", "judged_on": "samples", "held_out_samples": 1200},
    "options": {"sparsity": 0.800001},
    "warnings": ["few samples"],
}
STATE = ChainState(
    [LayerState.parse(random_state(2, 4, sparsity=0))],
    Metadata(card=CARD, columns=COLUMNS, labels=LABELS, sparsity=0.8),
)


@pytest.fixture
def file(cli):
    formats.write_file(STATE, "m.safetensors")
    return "m.safetensors"


@pytest.fixture(params=["local", "served"])
def model(request, cli, file):
    if request.param == "local":
        return file
    name, url = f"cli-{uuid4().hex}", request.getfixturevalue("server").url
    assert cli(f"upload {name} {file} --url {url}").err == "warning: few samples\n"
    return f"{name} --url {url}"


def write_csv(order):
    header = ",".join(COLUMNS[at] for at in order)
    np.savetxt("x.csv", X[:, order], "%.9g", ",", header=header, comments="")


def test_columns_in_any_order_give_scores_under_the_class_names(cli, file, model):
    write_csv([2, 0, 3, 1])
    assert cli(f"infer {model} x.csv -o y.csv --json").json["labels"] == list(LABELS)
    assert Path("y.csv").read_text().startswith("no,yes\n")
    found = np.loadtxt("y.csv", "f4", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(found, sparse8.load(file)(X))
    write_csv([2, 0, 3])
    assert "lacks the model's column 'income'" in cli(f"infer {model} x.csv").error


def test_inspect_shows_the_card_and_one_figure_each_for_sparsity_and_size(cli, file, model):
    size = Path(file).stat().st_size
    report = cli(f"inspect {model} --json").json
    assert (report["card"], report["sparsity"], report["bytes"]) == (CARD, 0.8, size)
    text = cli(f"inspect {model}").out
    assert "chain with 1 layer, 80.0% sparse, " in text
    assert "  columns: age, income, rooms, score\n" in text
    card = [r"source: org/\x1b[2Jmodel", "report: It agrees. (1,200 held-out samples)"]
    card += "options: sparsity 0.8", "warning: few samples"
    assert text.endswith("Model card\n" + "".join(f"  {line}\n" for line in card))


def test_a_format_that_drops_the_names_says_so(cli, file):
    assert "column names are left out" in cli(f"convert {file} m.qcir").err
    assert not cli(f"convert {file} m.json").err


def test_the_client_sends_a_models_metadata_and_raises_its_warnings(file, server):
    name = f"client-{uuid4().hex}"
    with Client(server.url) as client:
        with pytest.warns(ServerWarning, match="few samples") as heard:
            client.upload(name, sparse8.load(file))
        assert client.metadata(name)["columns"] == list(COLUMNS)
    assert [warning.filename for warning in heard] == [__file__]
