"""What the release's tests share. They hold later releases to the docs of release 5f18929.

These tests use only documented names and no helper from outside this folder. If one fails, mend
the product: never edit the test or write a fixture again.

Release 5f18929 wrote the fixtures, from seeded random weights:

- `layer` (13x22, with weight zero points, a bias and every default), `bare` (the same with no
  defaults), `gelu` (with an input pair and GELU) and `chain` (`layer`, then a per-tensor layer in
  4x1 blocks), each by `pickle.dumps` and by `sparse8.save`;
- `calls.json` lists calls on them, and `arrays.npz` holds the weights, inputs and outputs;
- `tensors_*.qcir`, by `qcir.write_tensors`;
- `store`, by `sparse8 serve`: `gelu`, `layer`, `chain` and `bare` were uploaded as `ffn`, versions
  1 and 4 were deleted, and `bare` was uploaded as `FfN`.

`module.pt` and `graph.onnx` are from PyTorch and ONNX Runtime, as are their outputs in the arrays.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

FIXTURES = Path(__file__).with_name("fixtures")
PROGRAM = Path(sys.executable).with_name("sparse8")
ARRAYS = dict(np.load(FIXTURES / "arrays.npz"))
CALLS = json.loads((FIXTURES / "calls.json").read_text())
DEFAULTS = {
    "input_scale": 0.03125,
    "input_zero_point": 120,
    "output_scale": 0.0625,
    "output_zero_point": 100,
    "activation": "relu",
}
PYTORCH_PAIRS = {
    "input_scale": 0.02,
    "input_zero_point": 121,
    "output_scale": 0.11,
    "output_zero_point": 101,
}
ONNX_LAYERS = ["fc0_quant", "fc1_quant"]
DATATYPES = {
    "UINT8": np.uint8,
    "INT8": np.int8,
    "INT32": np.int32,
    "FP16": np.float16,
    "FP32": np.float32,
    "FP64": np.float64,
}
KERNEL_VARIABLES = ("SPARSE8_CACHE_DIR", "SPARSE8_ISA", "SPARSE8_PREBUILT")


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def assert_holds(found, expected):
    """`found` has these fields, and may have more."""
    assert {field: found[field] for field in expected} == expected


def assert_answers_as(name, model):
    """`model(x, **parameters)` gives what the release gave for the fixture `name`."""
    calls = [call for call in CALLS if call["model"] == name]
    assert calls
    for call in calls:
        found = model(ARRAYS[call["input"]], **call["parameters"])
        expected = ARRAYS[call["output"]]
        if "gelu" in (name, call["parameters"].get("activation")):
            # Each of the two releases may be 1e-6 from the true value.
            np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-6, strict=True)
        else:
            np.testing.assert_array_equal(found, expected, str(call), strict=True)


def recorded(model, input, **parameters):
    """The release's output for one call."""
    wanted = model, input, parameters
    (call,) = (c for c in CALLS if (c["model"], c["input"], c["parameters"]) == wanted)
    return ARRAYS[call["output"]]


def environment(**variables):
    """This process's, without the variables that would configure a server or a client."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SPARSE8_") or name in KERNEL_VARIABLES
    }
    return inherited | {name: str(value) for name, value in variables.items()}


def run(*command, cwd=None, **variables):
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=280,
    )


def wait_for(condition):
    deadline = time.monotonic() + 280
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def request_body(x, **parameters):
    datatype = next(name for name, dtype in DATATYPES.items() if dtype == x.dtype)
    tensor = {"name": "input", "datatype": datatype, "shape": x.shape, "data": x.ravel().tolist()}
    return {"inputs": [tensor], "parameters": parameters}


def output_of(response):
    assert response.status_code == 200, response.text
    (tensor,) = response.json()["outputs"]
    return np.array(tensor["data"], DATATYPES[tensor["datatype"]]).reshape(tensor["shape"])


def assert_refused(response, status, code):
    assert (response.status_code, response.json()["code"]) == (status, code), response.text
    assert response.json()["error"]
    assert response.headers["X-Request-ID"]


def log_lines(log):
    whole_lines = log.read_text().split("\n")[:-1]
    return [json.loads(line) for line in whole_lines if line.startswith("{")]


@dataclass
class Server:
    url: str
    http: httpx.Client
    store: Path
    log: Path
    printed: Path

    def infer(self, model, x, **parameters):
        """`model` is a name, or `name/versions/N`."""
        return self.http.post(f"/v2/models/{model}/infer", json=request_body(x, **parameters))

    def upload(self, name, fixture, **query):
        content = (FIXTURES / fixture).read_bytes()
        return self.http.put(f"/v2/models/{name}", content=content, params=query)

    def samples(self, metric):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [each for family in families for each in family.samples if each.name == metric]

    def logged(self, request_id):
        return [line for line in log_lines(self.log) if line.get("request_id") == request_id]


@contextmanager
def serving(folder, settings, given_as="flags", **variables):
    """`sparse8 serve` on a copy of the release's store. `settings` maps flags to values."""
    store = shutil.copytree(FIXTURES / "store", folder / "store")
    command = [PROGRAM, "serve"]
    for flag, value in ({"--port": 0, "--store": store} | settings).items():
        if given_as == "flags":
            command += [flag] if value is True else [flag, str(value)]
        else:
            name = "SPARSE8_" + flag.removeprefix("--").replace("-", "_").upper()
            variables[name] = "true" if value is True else value
    log, printed = folder / "stderr", folder / "stdout"
    with log.open("w") as stderr, printed.open("w") as stdout:
        process = subprocess.Popen(
            command, env=environment(**variables), stdout=stdout, stderr=stderr
        )

    def announced_url():
        assert process.poll() is None, log.read_text()
        return next((line["url"] for line in log_lines(log) if line.get("event") == "ready"), None)

    try:
        url = wait_for(announced_url)
        key = settings.get("--api-key")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with httpx.Client(base_url=url, headers=headers, timeout=120) as http:
            yield Server(url, http, store, log, printed)
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
