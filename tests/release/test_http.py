"""The routes, headers and errors of http.md, and the metrics and log of deployment.md."""

import gzip
import json
import zlib

import numpy as np
import pytest

import sparse8
from tests.release.harness import (
    ARRAYS,
    DEFAULTS,
    FIXTURES,
    ONNX_LAYERS,
    PYTORCH_PAIRS,
    assert_answers_as,
    assert_holds,
    assert_refused,
    assert_same,
    output_of,
    recorded,
    request_body,
    wait_for,
)

INFER = "/v2/models/ffn/versions/2/infer"
X, Y = ARRAYS["uint8"], recorded("layer", "uint8")
LENGTH = "Inference-Header-Content-Length"


def test_server_routes(served):
    for path in "/v2/health/live", "/v2/health/ready", "/docs":
        assert served.http.get(path).status_code == 200
    about = served.http.get("/v2").json()
    assert about["name"] == "sparse8"
    assert about["version"]
    assert about["isa"]
    assert "binary_tensor_data" in about["extensions"]


def test_lists(served):
    listed = served.http.get("/v2/models").json()["models"]
    for models in listed, served.http.post("/v2/repository/index").json():
        rows = [(model["name"], model["version"], model["state"]) for model in models]
        stored = sorted(row for row in rows if row[0].lower() == "ffn")
        assert stored == [("FfN", "1", "READY"), ("ffn", "2", "READY"), ("ffn", "3", "READY")]


@pytest.mark.parametrize(("model", "outputs"), [("ffn", 8), ("ffn/versions/2", 13)])
def test_metadata_readiness_and_config(served, model, outputs):
    metadata = served.http.get(f"/v2/models/{model}").json()
    assert_holds(metadata, {"name": "ffn", "versions": ["2", "3"]})
    assert_holds(metadata["inputs"][0], {"name": "input", "shape": [-1, 22]})
    assert_holds(metadata["outputs"][0], {"name": "output", "shape": [-1, outputs]})
    first = metadata["layers"][0]
    assert_holds(first, {"out_features": 13, "in_features": 22, "block": [1, 4]} | DEFAULTS)
    assert 0 < first["sparsity"] < 1
    assert first["bytes"] > 0

    assert served.http.get(f"/v2/models/{model}/ready").json()["ready"] is True
    config = served.http.get(f"/v2/models/{model}/config").json()
    assert_holds(config["input"][0], {"name": "input", "dims": [-1, 22]})
    assert_holds(config["output"][0], {"name": "output", "dims": [-1, outputs]})


@pytest.mark.parametrize("format", ["json", "safetensors", "qcir"])
def test_download_and_upload(served, format, tmp_path):
    path = tmp_path / f"weights.{format}"
    for model, name in ("ffn", "chain"), ("ffn/versions/2", "layer"):
        path.write_bytes(served.http.get(f"/v2/models/{model}/weights?format={format}").content)
        assert_answers_as(name, sparse8.load(path))
    assert served.upload(f"http-{format}", f"chain.{format}", format=format).status_code == 201
    assert_same(output_of(served.infer(f"http-{format}", X)), recorded("chain", "uint8"))


def test_uploads_from_other_tools(served):
    assert served.upload("http-pytorch", "module.pt", format="pytorch").status_code == 201
    answer = served.infer("http-pytorch", ARRAYS["pytorch_input"], **PYTORCH_PAIRS)
    assert_same(output_of(answer), ARRAYS["pytorch_output"])
    picked = served.upload("http-onnx", "graph.onnx", format="onnx", layer=ONNX_LAYERS)
    assert (picked.status_code, len(picked.json()["layers"])) == (201, 2)


def test_the_life_of_a_name(served):
    first, again = (served.upload("Life_1.x", "layer.json") for _ in range(2))
    assert (first.status_code, again.status_code) == (201, 200)
    assert_holds(again.json(), {"name": "Life_1.x", "version": "1"})
    second = served.upload("Life_1.x", "chain.json", layer="1:relu").json()
    assert second["version"] == "2"
    assert_holds(second["layers"][0], {"out_features": 8, "activation": "relu"})

    assert served.http.delete("/v2/models/Life_1.x/versions/2").status_code == 204
    assert_same(output_of(served.infer("Life_1.x", X)), Y)
    assert served.http.delete("/v2/models/Life_1.x").status_code == 204
    assert_refused(served.http.get("/v2/models/Life_1.x"), 404, "unknown_model")


def test_an_answer_in_json(served):
    ignored = {"priority": 1, "timeout": 10**9, "content_type": "np"}
    ignored |= {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    body = request_body(X, **ignored) | {"id": "mine"}
    body["inputs"][0]["data"] = X.tolist()
    answer = served.http.post(INFER, content=json.dumps(body), headers={"Content-Type": "a/b"})
    assert_same(output_of(answer), Y)
    assert_holds(answer.json(), {"model_name": "ffn", "model_version": "2", "id": "mine"})
    (tensor,) = answer.json()["outputs"]
    assert tensor["name"] == "output"
    assert_holds(tensor["parameters"], {"scale": 0.0625, "zero_point": 100})


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("shape", [(22,), (0, 22), (2, 1, 22)])
def test_other_float_widths_and_ranks(served, dtype, shape):
    x = np.resize(ARRAYS["float32"], shape).astype(dtype)
    assert_same(output_of(served.infer("FfN", x)), sparse8.load(FIXTURES / "bare.json")(x))


@pytest.mark.parametrize(
    "wish",
    [
        {"parameters": {"binary_data_output": True}},
        {
            "parameters": {"binary_data_output": False},
            "outputs": [{"name": "output", "parameters": {"binary_data": True}}],
        },
    ],
)
def test_binary_tensors(served, wish):
    tensor = {"name": "input", "datatype": "UINT8", "shape": X.shape}
    tensor["parameters"] = {"binary_data_size": X.nbytes}
    head = json.dumps({"inputs": [tensor]} | wish).encode()
    answer = served.http.post(INFER, content=head + X.tobytes(), headers={LENGTH: str(len(head))})
    length = int(answer.headers[LENGTH])
    (output,) = json.loads(answer.content[:length])["outputs"]
    assert output["parameters"]["binary_data_size"] == Y.nbytes
    assert answer.content[length:] == Y.tobytes()


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compression(served, name, pack):
    headers = {"Content-Encoding": name, "Accept-Encoding": name}
    file = pack((FIXTURES / "layer.json").read_bytes())
    assert served.http.put(f"/v2/models/{name}", content=file, headers=headers).status_code == 201
    body = pack(json.dumps(request_body(X)).encode())
    answer = served.http.post(f"/v2/models/{name}/infer", content=body, headers=headers)
    assert answer.headers["Content-Encoding"] == name
    assert_same(output_of(answer), Y)


def test_errors(served):
    http = served.http
    state = json.loads((FIXTURES / "layer.json").read_text()) | {"in_features": 1}
    assert_refused(http.get("/v2/models/-name"), 400, "invalid_request")
    assert_refused(http.post(INFER, content="{"), 400, "invalid_request")
    assert_refused(served.upload("bad", "layer.json", format="safetensors"), 400, "invalid_file")
    assert_refused(http.put("/v2/models/bad", json=state), 400, "invalid_state")
    assert_refused(served.infer("ffn", X, input_scale=1.0), 400, "invalid_parameter")
    assert_refused(served.infer("ffn", X[:, :21]), 400, "invalid_tensor")
    assert_refused(http.get("/v2/models/bad"), 404, "unknown_model")
    assert_refused(http.get("/v2/no-such-route"), 404, "unknown_route")
    assert_refused(http.patch("/v2/models/ffn"), 405, "method_not_allowed")


def test_a_damaged_version_fails_alone(served):
    folder, data = served.store / "models/damaged", (FIXTURES / "layer.safetensors").read_bytes()
    folder.mkdir()
    (folder / "1.safetensors").write_bytes(data)
    (folder / "2.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert_refused(served.infer("damaged", X), 500, "damaged_model")
    assert_same(output_of(served.infer("damaged/versions/1", X)), Y)


def test_the_request_id_is_answered_and_logged(served):
    answer = served.http.get("/v2/models/absent", headers={"X-Request-ID": "my request"})
    assert answer.headers["X-Request-ID"] == "my request"
    wait_for(lambda: served.logged("my request"))


def test_metrics(served):
    def total(metric, **labels):
        samples = served.samples(metric)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    served.upload("counted", "layer.json")
    output_of(served.infer("counted", X))
    served.http.get("/v2/models/absent")
    assert total("sparse8_model_requests_total", model="counted", version="1") == 1
    assert total("sparse8_model_bytes", model="counted", version="1") > 0
    assert total("sparse8_requests_total", route="infer", status="200") >= 1
    assert total("sparse8_errors_total", code="unknown_model") >= 1
    for histogram in "sparse8_queue_seconds", "sparse8_compute_seconds", "sparse8_call_rows":
        assert total(f"{histogram}_bucket", le="+Inf") >= 1
    assert total("sparse8_call_rows_sum") >= len(X)
    for gauge in "sparse8_queue_bytes", "sparse8_store_staleness_seconds":
        assert [each.value for each in served.samples(gauge)] == [0]
