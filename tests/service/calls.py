"""The protocol by hand, as any HTTP client would speak it."""

import json

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from sparse8 import formats
from sparse8.spec.state import LayerState

DATATYPES = {"UINT8": "u1", "INT8": "i1", "INT32": "i4", "FP16": "f2", "FP32": "f4", "FP64": "f8"}
DATATYPES["INT64"] = "i8"
JSON_LENGTH = "Inference-Header-Content-Length"


def connect(server, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    # Plain HTTP has no use for certificates, and loading them is slow.
    return httpx.Client(
        base_url=server.url, headers=headers, timeout=120, limits=limits, verify=False
    )


def file_of(*states, format="safetensors"):
    return formats.write([LayerState.parse(state) for state in states], format)


def upload(http, name, *states, format="safetensors"):
    content = file_of(*states, format=format)
    return http.put(f"/v2/models/{name}", params={"format": format}, content=content)


def named_request(inputs, binary=False, parameters=None, **fields):
    """The arguments of `post` for one inference."""
    tensors = []
    for name, x in inputs.items():
        datatype = next(name for name, code in DATATYPES.items() if x.dtype == code)
        sized = {"parameters": {"binary_data_size": x.nbytes}}
        content = sized if binary else {"data": x.ravel().tolist()}
        tensors.append({"name": name, "datatype": datatype, "shape": x.shape} | content)
    parameters = ({"binary_data_output": True} if binary else {}) | (parameters or {})
    text = json.dumps({"inputs": tensors, "parameters": parameters} | fields).encode()
    if not binary:
        return {"content": text}
    tail = b"".join(x.tobytes() for x in inputs.values())
    return {"content": text + tail, "headers": {JSON_LENGTH: str(len(text))}}


def request_of(x, binary=False, **parameters):
    return named_request({"input": x}, binary, parameters)


def post(http, model, x, binary=False, **parameters):
    return http.post(f"/v2/models/{model}/infer", **request_of(x, binary, **parameters))


def named_outputs(response):
    assert response.status_code == 200, response.text
    at = int(response.headers.get(JSON_LENGTH, len(response.content)))
    outputs = {}
    for output in json.loads(response.content[:at])["outputs"]:
        dtype = DATATYPES[output["datatype"]]
        if "data" in output:
            flat = np.array(output["data"], dtype)
        else:
            start, at = at, at + output["parameters"]["binary_data_size"]
            flat = np.frombuffer(response.content[start:at], dtype)
        outputs[output["name"]] = flat.reshape(output["shape"])
    assert at == len(response.content)
    return outputs


def output_of(response):
    (output,) = named_outputs(response).values()
    return output


def infer(http, model, x, binary=False, **parameters):
    return output_of(post(http, model, x, binary, **parameters))


def marked(mark, channels=1):
    """A layer that answers `mark` on every channel, so that an answer tells its version."""
    return {
        "serialization_version": 2,
        "bias": np.full(channels, mark, np.float32),
        "out_features_block_size": 1,
        "in_features_block_size": 4,
        "weight_scales": [1.0],
        "weight_zero_points": [0],
        "per_tensor": True,
        "row_block_indices": np.arange(channels + 1),
        "col_block_indices": np.zeros(channels, np.int32),
        "weight_values": np.full(4 * channels, 129, np.uint8),
        "out_features": channels,
        "in_features": 4,
    }


def ask(http, model):
    return post(http, model, np.zeros(4, np.float32), binary=True)


def mark_of(http, model):
    (mark,) = np.unique(output_of(ask(http, model)))
    return int(mark)


def assert_refused(response, status, code, *words):
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/json"
    error = response.json()
    assert error.keys() - {"field", "parts"} == {"error", "code"}
    assert error["code"] == code, error
    for word in words:
        assert word in error["error"]


def metric(http, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def versions(http, name):
    return [int(m["version"]) for m in http.get("/v2/models").json()["models"] if m["name"] == name]
