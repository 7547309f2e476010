"""The models that are timed, as `sparse8 compress` makes them."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import workloads, zoo


class Case(NamedTuple):
    title: str
    #: A key of `zoo.MODELS`.
    model: str
    flags: str = ""
    #: Gives the texts, or the pairs, for `--text`.
    samples: Callable[[], list] = workloads.calibration

    @property
    def hub_id(self):
        return zoo.MODELS[self.model].hub_id

    @property
    def task(self):
        return zoo.MODELS[self.model].task

    @property
    def stem(self):
        return "-".join([self.model, self.samples.__name__, *self.flags.replace("--", "").split()])

    def tokenize(self, texts, max_tokens=workloads.MAX_TOKENS):
        """A reranker gets each lone text as a document for the usual query."""
        if self.task == "rerank":
            texts = [(workloads.QUERY, x) if isinstance(x, str) else x for x in texts]
        return workloads.tokenize(self.hub_id, texts, max_tokens)


CASES = {
    "minilm": Case("MiniLM, not pruned", "minilm"),
    "e5": Case("E5-small, not pruned", "e5"),
    "distilbert": Case("DistilBERT at 75%", "distilbert", "--sparsity 0.75"),
}


def samples_file(case):
    def build(path):
        records = ([x] if isinstance(x, str) else x for x in case.samples())
        lines = (json.dumps(dict(zip(("text", "pair"), x, strict=False))) for x in records)
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")

    return zoo.cached(f"samples-{case.samples.__name__}", build, ".jsonl")


def compressed(case):
    """The file that the command writes. It is made once."""

    def build(path):
        command = [Path(sys.executable).with_name("sparse8"), "compress", case.hub_id]
        command += ["--text", samples_file(case), "--text-column", "text"]
        command += ["--text-column", "pair"] * (case.task == "rerank")
        subprocess.run([*command, *case.flags.split(), "-o", path], check=True)

    return zoo.cached(case.stem, build, ".safetensors")
