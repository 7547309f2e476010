"""What a fresh process pays to load a file and make one call."""

import json
import subprocess
import sys
from importlib import import_module
from time import perf_counter

import numpy as np
import psutil

#: Each library, and its function that loads a file.
LOADERS = {"sparse8": "load", "onnxruntime": "InferenceSession"}


def measure(library, path):
    command = [sys.executable, "-m", __name__, library, path]
    return json.loads(subprocess.check_output(command))


def _measure_here(library, path):
    def state():
        return np.array([psutil.Process().memory_info().rss, perf_counter()])

    start = state()
    load = getattr(import_module(library), LOADERS[library])
    imported = state()
    model = load(path)
    declared = model.inputs if callable(model) else model.get_inputs()
    inputs = {each.name: np.ones((1, 128), np.int64) for each in declared}
    model(inputs) if callable(model) else model.run(None, inputs)
    return {"import": (imported - start).tolist(), "model": (state() - imported).tolist()}


if __name__ == "__main__":
    print(json.dumps(_measure_here(*sys.argv[1:])))
