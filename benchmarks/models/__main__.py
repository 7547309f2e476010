"""Measures speed, memory and agreement, then rewrites the figures in docs/guides/networks.md."""

import argparse
import os
import sys

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

from benchmarks import figures
from benchmarks.models import agreement, footprint, report, speed, zoo

#: Enough numbers that one unlucky rounding doesn't decide a distance.
SAMPLES = {"minilm": 100, "distilbert": 100, "vit": 4, "mlp": 8}


def measure_speed():
    return report.speed({case: speed.measure(*case) for case in speed.CASES})


def measure_footprint():
    path = zoo.quantized("distilbert", 0.8, attention="eager")
    footprint.measure("sparse8", path)  # warms the kernel cache, and the file's pages
    return report.footprint({name: footprint.measure(name, path) for name in footprint.LOADERS})


def measure_agreement():
    results = {
        title: agreement.measure(path, zoo.samples(model)[: SAMPLES[model]])
        for title, path, model in agreement.cases()
    }
    if failed := {title: result for title, result in results.items() if not result.holds}:
        sys.exit(f"these do not agree with ONNX Runtime: {failed}")
    return report.agreement(results)


PARTS = {"speed": measure_speed, "footprint": measure_footprint, "agreement": measure_agreement}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    for name in parser.parse_args().only:
        print(f"measuring {name}", file=sys.stderr)
        peers = ["onnxruntime", *["openvino"] * (name == "speed")]
        text = "\n\n".join([*PARTS[name](), figures.measured_on(*peers)])
        figures.publish("guides/networks.md", name, text)
        print(text, flush=True)


main()
