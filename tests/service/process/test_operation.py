"""Starting a server, and watching it."""

import json
import shlex
import socket
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest

from sparse8.kernels import ISA
from sparse8_service.process.settings import Settings, flag
from tests.servers import COMMAND, clean_environment, eventually, running_server
from tests.service.calls import ask, marked, metric, post, upload, versions


def failure(*flags):
    env = clean_environment()
    done = subprocess.run([*COMMAND, *flags], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"host": "0.0.0.0"}, "--no-auth"),
        ({"host": ""}, "--no-auth"),
        ({"api_key": " "}, "printable"),
        ({"api_key": "secret-é"}, "printable"),
        ({"api_key": "secret", "infer_key": "secret"}, "must differ"),
        ({"max_memory": "0"}, "greater than 0"),
    ],
)
def test_bad_settings_are_refused_and_keys_are_not_shown(flags, words):
    with pytest.raises(ValueError, match=words) as refusal:
        Settings(**flags)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("flags", [{"api_key": "k"}, {"infer_key": "k"}, {"no_auth": True}])
def test_a_key_or_no_auth_allows_any_address(flags):
    assert Settings(host="0.0.0.0", **flags).host == "0.0.0.0"


def test_a_failure_to_start_is_one_line(tmp_path):
    assert "--max-memory (or SPARSE8_MAX_MEMORY) is 'lots'" in failure("--max-memory=lots")
    (tmp_path / "file").touch()
    assert "--store" in failure("--port=0", f"--store={tmp_path}/file")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure(f"--port={taken.getsockname()[1]}", f"--store={tmp_path}")


def test_the_example_prints_a_request_that_works():
    with running_server("--example") as server:
        eventually(lambda: "}'\n" in server.output())
        (line,) = (line for line in server.output().splitlines() if line.startswith("curl"))
        _, url, _, body = shlex.split(line)
        assert httpx.post(url, content=body).json()["outputs"][0]["data"] == [159, 58, 202]


def test_the_example_replaces_no_model(server, http):
    upload(http, "example", marked(7))
    with running_server("--example", "--store", server.store):
        assert len(versions(http, "example")) == 1


def test_the_manual_lists_every_setting_and_metric(http):
    manual = (Path(__file__).parents[3] / "docs/reference/server.md").read_text()
    metrics = [
        line.split()[2] for line in http.get("/metrics").text.splitlines() if "TYPE sp" in line
    ]
    assert len(metrics) > 5
    for name in (*map(flag, Settings.model_fields), *metrics):
        assert f"`{name}`" in manual


def test_server_metadata(http):
    metadata = http.get("/v2").json()
    assert (metadata["name"], metadata["isa"]) == ("sparse8", ISA.name)
    assert "binary_tensor_data" in metadata["extensions"]


def test_metrics_count_the_work_and_take_no_label_from_a_stranger(http, name):
    def counts():
        return np.array(
            [
                metric(http, "sparse8_requests_total", route="infer", status="200"),
                metric(http, "sparse8_errors_total", code="unknown_model"),
                metric(http, "sparse8_queue_seconds_count"),
                metric(http, "sparse8_compute_seconds_count"),
                metric(http, "sparse8_call_rows_sum"),
            ]
        )

    size = upload(http, name, marked(1)).json()["layers"][0]["bytes"]
    before = counts()
    post(http, name, np.zeros((2, 3, 4), np.float32))
    ask(http, "stranger")
    http.get("/stranger")
    assert (counts() - before).tolist() == [1, 1, 1, 1, 6]
    assert metric(http, "sparse8_model_bytes", model=name, version="1") == size
    assert "stranger" not in http.get("/metrics").text


def test_logs_carry_the_request_id_and_keep_users_text_as_text(server, http):
    response = http.get('/%0A{"event":"forged"}%1B[2J%C2%9B%25s', headers={"X-Request-ID": "id-7"})
    assert response.headers["x-request-id"] == "id-7"
    (event,) = eventually(lambda: [e for e in server.events() if e.get("request_id") == "id-7"])
    assert (event["path"], event["status"]) == ('/\n{"event":"forged"}\x1b[2J\x9b%s', 404)
    for line in server.output().splitlines():
        assert line.isprintable()
        assert json.loads(line)["event"] != "forged"


def test_an_absent_or_unusable_request_id_is_replaced(http):
    given = [{}, {}, {"X-Request-ID": "x" * 200}, {b"X-Request-ID": b"\xff"}]
    ids = {http.get("/v2", headers=headers).headers["x-request-id"] for headers in given}
    assert len(ids) == 4
    assert all(len(each) < 30 and each.isascii() for each in ids)
