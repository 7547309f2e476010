"""`sparse8 infer --text`."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparse8.errors import ParameterError, shown
from sparse8.formats import write_atomically
from sparse8_cli.data import read_texts, write_outputs
from sparse8_cli.data.outputs import spreadsheet_text
from sparse8_cli.models import text_tasks
from sparse8_cli.models.targets import Prediction
from sparse8_cli.terminal import counted, predictions, print_json, say

Samples = Sequence[tuple[str, ...]]
_OUTPUT_NAMES = {"embed": "embeddings", "rerank": "scores", "classify": "scores", "tag": "entities"}
_JSON_SUFFIXES, _DELIMITERS = (".json", ".jsonl"), {".csv": ",", ".tsv": "\t"}
_SHOWN_CHARACTERS = 72


def infer_text(
    target: text_tasks.Target,
    name: str,
    file: Path,
    columns: Sequence[str] | None,
    options: dict[str, Any],
    output: Path | None,
    as_json: bool,
) -> None:
    task, labels = text_tasks.task_and_labels(target, name)
    text_tasks.check_options(task, options)
    if task == "tag" and output and output.suffix.lower() not in (*_JSON_SUFFIXES, *_DELIMITERS):
        raise ParameterError(f"{shown(output.name)} cannot hold entities; write a .jsonl or a .csv")
    query = options.pop("query", None)
    pairs = None if task == "classify" else task == "rerank" and query is None
    samples: Samples = read_texts(file, columns, pairs, keep_empty=True)
    if query is not None:
        samples = [(query, *sample) for sample in samples]
    results = text_tasks.run_texts(target, task, samples, options)

    version = getattr(target, "version", None)
    if output:
        _write(task, results, labels, output)
    if task != "tag" and (as_json or output or task == "embed"):
        show = predictions.print_as_json if as_json else predictions.print_as_text
        show(name, Prediction({_OUTPUT_NAMES[task]: results}, version), output, False, labels)
    elif as_json:
        found = {"file": str(output)} if output else {"entities": results}
        print_json({"name": name, "version": version} | found)
    elif output:
        say(f"Wrote {output}: the entities of {counted(len(results), 'text')} from {name}")
    else:
        for sample, result in zip(samples, results, strict=True):
            say(_line(task, sample, result, labels))


def _line(task: str, sample: tuple[str, ...], result: Any, labels: Sequence[str]) -> str:
    if task == "tag":
        return "; ".join(f"{each['text']} ({each['label']})" for each in result) or "-"
    text = " | ".join(_shortened(text, _SHOWN_CHARACTERS // len(sample)) for text in sample)
    if task == "rerank":
        return f"{result:8.4f}  {text}"
    return f"{labels[result.argmax()]:{max(map(len, labels))}} {result.max():7.4f}  {text}"


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _write(task: str, results: Any, labels: Sequence[str], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in _JSON_SUFFIXES:
        rows = results if task == "tag" else results.tolist()
        if labels:
            rows = [dict(zip(labels, row, strict=True)) for row in rows]
        lines = rows if suffix == ".jsonl" else [rows]
        write_atomically(path, "".join(f"{json.dumps(line)}\n" for line in lines).encode())
    elif task == "tag":
        write_atomically(path, _entity_table(results, _DELIMITERS[suffix]).encode())
    else:
        write_outputs({_OUTPUT_NAMES[task]: results}, path, labels)


def _entity_table(results: Any, delimiter: str) -> str:
    """A row for each entity, with its text's number from 1."""
    table = io.StringIO()
    writer = csv.writer(table, delimiter=delimiter, lineterminator="\n")
    writer.writerow(["sample", "label", "score", "start", "end", "text"])
    for number, entities in enumerate(results, 1):
        for each in entities:
            label, text = spreadsheet_text(each["label"]), spreadsheet_text(each["text"])
            writer.writerow(
                [number, label, f"{each['score']:.6f}", each["start"], each["end"], text]
            )
    return table.getvalue()
