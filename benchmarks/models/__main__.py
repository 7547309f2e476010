"""Measures whole models, then rewrites this CPU's figures in docs/reference/performance.md."""

import argparse
import os
import sys

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

from benchmarks import figures
from benchmarks.models import agreement, engines, footprint, report, scaling, small_mlp, speed, zoo
from benchmarks.models.cases import CASES, compressed

PAGE = "reference/performance.md"
#: Enough numbers that one unlucky rounding doesn't decide a distance.
SAMPLES = {"minilm": 100, "distilbert": 100, "vit": 4, "mlp": 8}


def measure_speed(cases):
    return report.speed({case.title: speed.measure(case) for case in cases})


def measure_footprint(_):
    paths = {
        "sparse8": compressed(CASES["distilbert"]),
        "onnxruntime": engines.onnx_runtime_int8("distilbert", fused=True),
    }
    footprint.measure("sparse8", paths["sparse8"])  # warms the kernel cache, and the file's pages
    return report.footprint({name: footprint.measure(name, path) for name, path in paths.items()})


def measure_agreement(_):
    results = {
        title: agreement.measure(path, zoo.samples(model)[: SAMPLES[model]])
        for title, path, model in agreement.cases()
    }
    if failed := {title: result for title, result in results.items() if not result.holds}:
        sys.exit(f"these do not agree with ONNX Runtime: {failed}")
    return report.agreement(results)


PARTS = {
    "speed": measure_speed,
    "footprint": measure_footprint,
    "mlp": lambda _: report.small_mlp(small_mlp.measure()),
    "scaling": lambda _: report.scaling(scaling.measure(compressed(CASES["minilm"]))),
    "agreement": measure_agreement,
}
#: The versions that are noted below a table.
PACKAGES = {"model-times": ["numba", "onnxruntime", "openvino", "nncf", "ctranslate2"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=["speed", "footprint", "mlp"])
    parser.add_argument(
        "--models", nargs="+", choices=CASES, help="time only these, and leave the docs as they are"
    )
    arguments = parser.parse_args()
    cases = [CASES[name] for name in arguments.models or CASES]
    for name in ["speed"] if arguments.models else arguments.only:
        print(f"measuring {name}", file=sys.stderr)
        for topic, head, rows in PARTS[name](cases):
            print(figures.table([*head, figures.CPU_TITLE], rows), end="\n\n", flush=True)
            if not arguments.models:
                figures.publish_table(PAGE, topic, head, rows, PACKAGES.get(topic, ()))


main()
