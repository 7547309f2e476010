"""The benchmarks' tables in the docs."""

import pytest

from benchmarks import figures


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "DOCS", tmp_path)
    path = tmp_path / "page.md"
    path.write_text("Before\n<!-- speed -->\n<!-- /speed -->\nAfter\n")
    return path


def publish(cpu, *rows, head=("Model",), packages=()):
    return figures.publish_table("page.md", "speed", head, rows, packages, cpu).splitlines()


def test_a_run_replaces_its_own_column_and_keeps_the_others(page):
    publish("B", ["small", 1], ["large", 2])
    publish("A", ["small", 3], ["dropped", 4])
    assert publish("A", ["small", 5]) == [
        "| Model | A | B |",
        "| --- | --- | --- |",
        "| small | 5 | 1 |",
        "| large |  | 2 |",
    ]
    assert page.read_text().startswith("Before\n<!-- speed -->\n| Model |")
    assert page.read_text().endswith("<!-- /speed -->\nAfter\n")


def test_each_cpu_has_one_note_of_versions(page):
    for cpu in "ABA":
        publish(cpu, ["small", 1], packages=["numpy"])
    notes = [line.split(":")[0] for line in page.read_text().splitlines() if "numpy" in line]
    assert notes == ["- A", "- B"]


def test_figures_under_other_labels_are_not_mixed_in(page):
    publish("B", ["small", 1], packages=["numpy"])
    assert publish("A", ["small", 8, 2], head=["Model", "Batch"])[0] == "| Model | Batch | A |"
    assert "numpy" not in page.read_text()


def test_cpus_have_their_usual_names():
    assert figures.cpu_title("znver3", "avx2") == "Zen 3, AVX2"
    assert figures.cpu_title("icelake-server", "avx512vnni") == "Ice Lake, AVX-512 VNNI"
