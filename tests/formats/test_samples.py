import json
from pathlib import Path

import httpx
import numpy as np
import pytest

from sparse8 import Sparse8Error, formats

FOLDER = Path(__file__).parents[1] / "fixtures" / "samples"
SAMPLES = sorted(path for path in FOLDER.glob("*/*") if path.suffix != ".json")
each_sample = pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)


@each_sample
def test_a_sample_gives_its_recorded_output_over_http(server, path):
    call = json.loads(path.with_suffix(".json").read_text())
    url = f"{server.url}/v2/models/{path.name}"
    upload = httpx.put(
        url, params={"format": path.parent.name}, content=path.read_bytes(), timeout=60
    )
    assert upload.status_code == 201, upload.text
    shape = list(np.shape(call["input"]))
    body = {
        "inputs": [{"name": "input", "datatype": "UINT8", "shape": shape, "data": call["input"]}]
    }
    if path.suffix != ".qcir":  # a graph stores its own pairs
        body["parameters"] = call["parameters"]
    answer = httpx.post(f"{url}/infer", json=body, timeout=120).json()
    assert answer["outputs"][0]["data"] == np.ravel(call["output"]).tolist()


@each_sample
def test_a_truncated_file_and_a_wrong_format_are_named(path):
    data = path.read_bytes()
    with pytest.raises(Sparse8Error, match="truncated"):
        formats.read(data[: len(data) // 2], path.parent.name)
    with pytest.raises(Sparse8Error, match=f"looks like {path.parent.name}"):
        formats.read(data, "json")
