"""Runs each suite in a process of its own, then rewrites the figures in the docs."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import sparse8
from benchmarks import figures
from benchmarks.kernels import report
from benchmarks.kernels.suites import SUITES
from sparse8.kernels.cpu import available

RESULTS = Path(__file__).parents[2] / "build" / "bench" / figures.CPU
HELD_TO_AVX2 = {"SPARSE8_ISA": "avx2", "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2"}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=SUITES, help="reuse the others' last results")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        sparse8.set_num_threads(1)
        cells = list(SUITES[arguments.worker]())
        arguments.into.write_text(json.dumps(cells))
        return

    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in SUITES if arguments.only is None else arguments.only:
        if name == "avx2" and name not in available()[1:]:
            continue
        print(f"measuring {name}", file=sys.stderr)
        variables = os.environ | ONE_THREAD | (HELD_TO_AVX2 if name == "avx2" else {})
        worker = ["--worker", name, "--into", RESULTS / f"{name}.json"]
        subprocess.run([sys.executable, "-m", __package__, *worker], env=variables, check=True)
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    report.publish(results)


main()
