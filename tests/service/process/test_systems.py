"""Other systems, by simulation, and a port that another server takes during the start."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from sparse8_service.errors import RequestError
from sparse8_service.process.child import run_in_child
from tests.servers import COMMAND, clean_environment, eventually, running_server, with_patch
from tests.service.calls import assert_refused, connect, mark_of, marked, upload, versions

#: Its `sitecustomize` makes each Python process, a server's children too, act as on Windows.
WINDOWS = Path(__file__).parent / "windows"


@pytest.fixture(scope="module")
def windows():
    path = os.pathsep.join(filter(None, [str(WINDOWS), os.environ.get("PYTHONPATH")]))
    with running_server(env={"PYTHONPATH": path}) as server:
        yield server


def test_windows_uploads_serves_and_deletes(windows):
    with connect(windows) as http:
        upload(http, "m", marked(1)).raise_for_status()
        static = marked(2) | {"input_scale": 1, "input_zero_point": 0}
        upload(http, "m", static, format="onnx").raise_for_status()  # a child process reads this
        assert mark_of(http, "m") == 2
        http.delete("/v2/models/m/versions/2").raise_for_status()
        assert (mark_of(http, "m"), versions(http, "m")) == (1, [1])


def test_windows_sends_each_answer_at_once(windows):
    with connect(windows) as http:
        http.get("/v2").raise_for_status()
    closed = eventually(lambda: [e for e in windows.events() if e["event"] == "connection closed"])
    assert all(each["no_delay"] for each in closed)


@pytest.mark.parametrize("name", ["nul", "com1.v2", "model."])
def test_windows_refuses_a_name_that_cannot_be_a_folder(windows, name):
    with connect(windows) as http:
        assert_refused(upload(http, name, marked(1)), 400, "invalid_request", "Windows", name)
        assert http.get(f"/v2/models/{name}").status_code == 404


def test_a_childs_crash_on_windows_is_reported(monkeypatch):
    class Crashing(subprocess.Popen):
        def __exit__(self, *details):
            super().__exit__(*details)
            self.returncode = 0xC0000005

    monkeypatch.setattr(subprocess, "Popen", Crashing)
    with pytest.raises(RequestError, match="0xc0000005"):
        run_in_child(os._exit, 1)


RIVAL = """
import socket, sparse8_service.http.app as app
create_app, rival = app.create_app, socket.socket()
def create_after_the_rival_listens(settings):
    rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    rival.bind((settings.host, settings.port))
    rival.listen()
    return create_app(settings)
app.create_app = create_after_the_rival_listens
"""


@pytest.mark.parametrize(
    "loop", ["", "import sys; sys.modules['uvloop'] = None"], ids=["uv", "own"]
)
def test_of_two_servers_that_start_together_the_slower_fails_in_one_line(tmp_path, loop):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*with_patch(loop + RIVAL), *COMMAND, f"--port={port}", f"--store={tmp_path}"]
    env = clean_environment()
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    *logged, last = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"--port {port}" in last
    assert "in use" in last
    assert all(json.loads(line)["level"] == "info" for line in logged)
