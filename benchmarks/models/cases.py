"""The models that are timed, as `sparse8 compress` makes them."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import workloads, zoo


class Case(NamedTuple):
    title: str
    #: A key of `zoo.MODELS`.
    model: str
    sparsity: float = 0

    @property
    def hub_id(self):
        return zoo.MODELS[self.model].hub_id

    @property
    def is_classifier(self):
        return zoo.MODELS[self.model].output == "logits"


CASES = {
    "minilm": Case("MiniLM, not pruned", "minilm"),
    "e5": Case("E5-small, not pruned", "e5"),
    "distilbert": Case("DistilBERT at 75%", "distilbert", 0.75),
}


def compressed(case):
    """The file that the command writes. It is made once."""

    def build(path):
        texts = zoo.FOLDER / "calibration.txt"
        texts.write_text("\n".join(workloads.calibration()) + "\n", encoding="utf-8")
        command = [Path(sys.executable).with_name("sparse8"), "compress", case.hub_id]
        pruning = ["--sparsity", str(case.sparsity)] if case.sparsity else []
        subprocess.run([*command, "--text", texts, *pruning, "-o", path], check=True)

    return zoo.cached(f"{case.model}-{round(100 * case.sparsity)}", build, ".safetensors")
