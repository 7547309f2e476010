"""Triton's statistics and classification."""

import json
import time

import numpy as np
import pytest

from sparse8_service.core.inference.classification import classified
from tests.layers import random_input, random_state
from tests.service.calls import (
    ask,
    assert_refused,
    infer,
    marked,
    metric,
    post,
    request_of,
    upload,
)


def classify(http, name, x, count):
    body = json.loads(request_of(x)["content"])
    body["outputs"] = [{"name": "output", "parameters": {"classification": count}}]
    return http.post(f"/v2/models/{name}/infer", json=body)


@pytest.mark.parametrize(("rows", "count"), [(2, 3), (0, 3), (3000, 100)])
def test_classes_are_each_rows_highest_values(http, name, rows, count):
    upload(http, name, random_state(12, 8, sparsity=0))
    x = random_input(rows, 8, dtype=np.float32)
    y = infer(http, name, x)
    (output,) = classify(http, name, x, count).json()["outputs"]
    assert (output["datatype"], output["shape"]) == ("BYTES", [rows, min(count, 12)])
    ranked = (sorted(enumerate(row.tolist()), key=lambda pair: -pair[1])[:count] for row in y)
    assert output["data"] == [f"{value:f}:{index}" for row in ranked for index, value in row]


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.array([0, 255, 7, 255], np.uint8), ["255:1", "255:3", "7:2"]),
        (np.array([-128, 127, -1], np.int8), ["127:1", "-1:2", "-128:0"]),
        (np.array([np.nan, -np.inf, 0.5], np.float16), ["0.500000:2", "-inf:1", "nan:0"]),
        (np.array(2**63, np.uint64), [f"{2**63}:0"]),
        (np.zeros((2, 0)), [[], []]),
    ],
)
def test_the_order_of_classes(y, classes):
    assert classified({"y": y}, {"y": 3})["y"].tolist() == classes


def test_a_bad_count_or_too_many_classes_is_refused(http, name):
    upload(http, name, marked(1, channels=4096))
    x = np.zeros((600, 4), np.float32)
    for count in -1, 1.5, "3", True:
        assert_refused(classify(http, name, x[:1], count), 400, "invalid_request", "classification")
    assert_refused(classify(http, name, x, 4096), 413, "too_large", "max_output_bytes")


def test_statistics_count_each_version(http, name):
    for mark in 1, 2:
        upload(http, name, marked(mark))
    for rows in 3, 3, 5:
        infer(http, name, np.zeros((rows, 4), np.float32))
    post(http, name, np.zeros(5, np.float32))
    first, second = http.get(f"/v2/models/{name}/stats").json()["model_stats"]
    assert (first["version"], first["inference_count"], first["last_inference"]) == ("1", 0, 0)
    assert (second["inference_count"], second["execution_count"]) == (11, 3)
    assert abs(second["last_inference"] / 1000 - time.time()) < 300
    phases = second["inference_stats"]
    assert [phases[each]["count"] for each in ("success", "fail", "queue")] == [3, 1, 3]
    assert phases["success"]["ns"] > phases["queue"]["ns"] + phases["compute_infer"]["ns"] > 0
    batches = {each["batch_size"]: each["compute_infer"]["count"] for each in second["batch_stats"]}
    assert batches == {3: 2, 5: 1}
    assert http.get(f"/v2/models/{name}/versions/2/stats").json()["model_stats"] == [second]
    assert second in http.get("/v2/models/stats").json()["model_stats"]
    assert_refused(http.get(f"/v2/models/{name}/versions/3/stats"), 404, "unknown_model")


def test_a_model_named_stats_keeps_its_metadata(http):
    upload(http, "stats", marked(1))
    answer = http.get("/v2/models/stats").json()
    assert answer["versions"] == ["1"]
    assert "stats" in [each["name"] for each in answer["model_stats"]]


def test_a_models_series_outlast_a_version_but_not_the_model(http, name):
    for mark in 1, 2:
        upload(http, name, marked(mark))
        ask(http, name)
    post(http, name, np.zeros(5, np.float32))
    http.delete(f"/v2/models/{name}/versions/1")
    assert metric(http, "sparse8_request_seconds_count", model=name) == 2
    assert metric(http, "sparse8_errors_total", model=name, code="invalid_tensor") == 1
    errors = metric(http, "sparse8_errors_total")
    http.delete(f"/v2/models/{name}")
    assert name not in http.get("/metrics").text
    assert metric(http, "sparse8_errors_total") == errors
