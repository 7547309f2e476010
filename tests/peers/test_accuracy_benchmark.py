"""The accuracy benchmark from end to end, with tiny models in place of the real ones."""

import shutil
import sys

import pytest

from benchmarks import figures
from benchmarks.accuracy import __main__ as benchmark
from benchmarks.accuracy import cases, runs
from tests.peers.test_hugging_face import add_modules, saved


@pytest.mark.parametrize("name", cases.CASES)
def test_it_writes_its_page_and_resumes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    is_classifier = name == "distilbert"
    architecture = "BertForSequenceClassification" if is_classifier else "BertModel"
    saved(architecture, num_hidden_layers=1, max_position_embeddings=130)
    if not is_classifier:
        add_modules(("Pooling", {"pooling_mode": "mean"}))
    shutil.copy(figures.DOCS / "compress-models.md", tmp_path)
    monkeypatch.setattr(figures, "DOCS", tmp_path)
    monkeypatch.setitem(cases.CASES, name, cases.CASES[name]._replace(hub_id="m"))
    monkeypatch.setattr(cases, "_TEXTS_FITTED", 300)
    monkeypatch.setattr(runs, "_LEAST_MINUTES", 0.005)
    monkeypatch.setattr(runs, "_SECONDS_A_RACE", 0.01)
    line = f"accuracy --model {name} --minutes 0 --scored 20 --one-shot 0 0.5 --folder kept"
    monkeypatch.setattr(sys, "argv", line.split())

    benchmark.main()
    page = (tmp_path / "compress-models.md").read_text()
    written = page.split(f"<!-- {name} -->")[1].split(f"<!-- /{name} -->")[0]
    for row in "ONNX Runtime int8", "50%, one-shot", "recovered in", "up to 20 texts":
        assert row in written
    assert ("--max-error" in written) != is_classifier
    assert (tmp_path / f"accuracy-{name}-{figures.CPU}.png").stat().st_size

    monkeypatch.setattr(runs, "Job", None)  # nothing is compressed again
    benchmark.main()
