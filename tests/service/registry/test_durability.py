import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.servers import eventually, running_server
from tests.service.calls import (
    ask,
    assert_refused,
    connect,
    file_of,
    mark_of,
    marked,
    upload,
    versions,
)

CHANNELS = 50_000
# Root ignores file modes until it gives up this capability.
OBEYING_MODES = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def test_kill_9_loses_no_answered_upload_and_exposes_no_partial_one(tmp_path):
    rng, marks, answered, verified = random.Random(0), itertools.count(), set(), set()

    def upload_until_killed(http):
        with suppress(httpx.TransportError):
            for mark in marks:
                upload(http, f"m{mark}", marked(mark, CHANNELS)).raise_for_status()
                answered.add(mark)

    def verify(http):
        stored = {int(model["name"][1:]) for model in http.get("/v2/models").json()["models"]}
        assert stored >= answered
        for mark in stored - verified:
            assert mark_of(http, f"m{mark}") == mark
        verified.update(stored)

    for _ in range(4):
        with running_server("--store", tmp_path) as server, ThreadPoolExecutor(8) as pool:
            http = connect(server)
            verify(http)
            # With eight at once, one kill lands at eight different points.
            uploaders = [pool.submit(upload_until_killed, http) for _ in range(8)]
            try:
                eventually(lambda: answered - verified)
                time.sleep(rng.uniform(0, 0.2))
            finally:
                server.process.kill()
            for uploader in uploaders:
                uploader.result()
    with running_server("--store", tmp_path) as server:
        verify(connect(server))


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs Linux's prlimit")
def test_a_full_store_refuses_clearly_and_loses_nothing(tmp_path):
    with running_server("--store", tmp_path) as server, connect(server) as http:
        upload(http, "m", marked(1))
        process = psutil.Process(server.process.pid)
        soft, hard = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (100_000, hard))  # the write fails partway
        response = upload(http, "m", marked(2, CHANNELS))
        assert_refused(response, 503, "store_unavailable", "cannot be written", "File too large")
        assert (mark_of(http, "m"), versions(http, "m")) == (1, [1])
        assert not list((tmp_path / "drafts").iterdir())

        process.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))
        assert upload(http, "m", marked(2, CHANNELS)).json()["version"] == "2"


def test_a_read_only_store_serves_and_refuses_writes_clearly(tmp_path):
    folder = tmp_path / "store/models/m"
    folder.mkdir(parents=True)
    (folder / "1.safetensors").write_bytes(file_of(marked(1)))
    for each in (folder, *folder.parents[:2]):
        each.chmod(0o555)
    with running_server("--store", tmp_path / "store", prefix=OBEYING_MODES) as server:
        http = connect(server)
        for response in (upload(http, "m", marked(2)), http.delete("/v2/models/m")):
            assert_refused(response, 503, "store_unavailable", "written", "Permission denied")
        assert (mark_of(http, "m"), versions(http, "m")) == (1, [1])


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:-9], lambda data: b""],
    ids=["one bit", "truncated", "emptied"],
)
def test_a_damaged_file_fails_only_its_own_version(server, http, name, spoil):
    folder = Path(server.store, "models", name)
    folder.mkdir()
    (folder / "1.safetensors").write_bytes(file_of(marked(1)))
    (folder / "2.safetensors").write_bytes(spoil(file_of(marked(2))))
    for response in (ask(http, name), http.get(f"/v2/models/{name}/weights?format=safetensors")):
        assert_refused(response, 500, "damaged_model", "version 2", name, "damaged")
    assert mark_of(http, f"{name}/versions/1") == 1
    index = http.post("/v2/repository/index", json={"ready": True}).json()
    assert [entry["version"] for entry in index if entry["name"] == name] == ["1"]

    assert upload(http, name, marked(2)).json()["version"] == "3"
    assert mark_of(http, name) == 2


def test_a_later_releases_file_is_not_called_damaged(server, http, name):
    folder = Path(server.store, "models", name)
    folder.mkdir(parents=True)
    later = file_of(marked(1)).replace(b'"sparse8.version":"1"', b'"sparse8.version":"9"')
    (folder / "1.safetensors").write_bytes(later)
    assert_refused(ask(http, name), 500, "damaged_model", "later release", "upgrade")
