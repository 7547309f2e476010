"""The time and memory of pruning BERT-base to one sparsity, beside release 0.1.0."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import sparse8
from benchmarks.accuracy import texts
from benchmarks.models import zoo

ROOT = Path(__file__).parents[2]
EARLIER, ITS_COMMIT = "0.1.0", "f24498c"
_WARM_UP = "import sparse8.kernels; sparse8.kernels.warm_up()"


def rows():
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", ITS_COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        lines = (" ".join(text.split()) for text in texts.sample_sentences())
        Path(folder, "samples.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        before, now = (_measure(source, folder) for source in (Path(folder), ROOT))
    for release, (seconds, nbytes) in (EARLIER, before), (sparse8.__version__, now):
        yield release, f"{seconds:.0f} s ({seconds / before[0]:.2f}x), {nbytes / 1e9:.2f} GB"


def _measure(source, folder):
    """Seconds, and peak resident bytes."""
    paths = os.pathsep.join(str(source / part) for part in ("models", "service"))
    where = {"cwd": folder, "env": os.environ | {"PYTHONPATH": paths}}
    subprocess.run([sys.executable, "-c", _WARM_UP], check=True, **where)
    command = [sys.executable, "-c", "from sparse8_cli import main; main()", "compress"]
    command += zoo.MODELS["ner"].hub_id, "--text", "samples.txt", "--sparsity", "0.75"
    start = time.monotonic()
    process = subprocess.Popen([*command, "-o", "pruned.safetensors"], **where)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"compressing with {source} failed")
    return time.monotonic() - start, 1024 * usage.ru_maxrss
