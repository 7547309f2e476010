import os
import re
import signal
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import sparse8_client
from sparse8_service.process.settings import Settings
from sparse8_service.workers.worker import share_of
from tests.servers import COMMAND, clean_environment, eventually, running_server, with_patch
from tests.service.calls import (
    ask,
    connect,
    file_of,
    mark_of,
    marked,
    metric,
    post,
    request_of,
    upload,
)
from tests.service.grpc.calls import dial, refusal_of
from tests.service.lookups import FEED, lookup
from tests.service.workers.churn import Churn, replace_a_worker, worker_ids


@pytest.fixture(scope="module")
def pair():
    with running_server(
        "--workers=2", "--grpc-port=0", "--example", "--max-queue-bytes=8MB"
    ) as server:
        yield server


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def to_each_worker(server):
    """A connection to each, the older first: only a worker that runs can accept one."""
    with connect(server) as first, connect(server) as second:
        for http, other in zip((first, second), worker_ids(server)[:-3:-1], strict=True):
            with paused(other):
                http.get("/v2").raise_for_status()
        yield first, second


def test_an_answered_write_holds_on_the_other_worker(pair, name):
    with to_each_worker(pair) as (first, second):
        assert ask(second, name).status_code == 404
        for mark in 1, 2:
            upload(first, name, marked(mark))
            assert mark_of(second, name) == mark
        second.delete(f"/v2/models/{name}/versions/2")
        assert mark_of(first, name) == 1


def test_counts_cover_both_workers_and_outlive_one(pair, name):
    def counts(http):
        (statistics,) = http.get(f"/v2/models/{name}/stats").json()["model_stats"]
        answered = metric(http, "sparse8_request_seconds_count", model=name)
        return statistics["inference_stats"]["success"]["count"], answered

    with to_each_worker(pair) as (first, second):
        size = upload(first, name, marked(1)).json()["layers"][0]["bytes"]
        for http in (first, first, second):
            mark_of(http, name)
        assert counts(first) == counts(second) == (3, 3)
        assert metric(first, "sparse8_model_bytes", model=name) == 2 * size
        replace_a_worker(pair)
        assert counts(second) == (3, 3)
        assert metric(second, "sparse8_model_bytes", model=name) == size
        assert metric(second, "sparse8_workers") == 2


def test_the_page_the_statistics_and_the_metrics_agree_with_the_clients(pair, name):
    def shown(http):
        page = http.get(f"/?model={name}&version=1").text
        rows = [
            re.findall(f'"{label}" class="number">(.*?)<', page) for label in ("Answered", "Failed")
        ]
        return [tuple(map(int, row)) for row in zip(*rows, strict=True)][::-1]

    def in_statistics(http):
        versions = http.get(f"/v2/models/{name}/stats").json()["model_stats"]
        counts = [each["inference_stats"] for each in versions]
        return [(each["success"]["count"], each["fail"]["count"]) for each in counts]

    def too_large():
        headers = {"Content-Length": str(2**31), "Expect": "100-continue"}
        with closing(HTTPConnection(urlsplit(pair.url).netloc)) as connection:
            connection.request("POST", f"/v2/models/{name}/versions/1/infer", headers=headers)
            return connection.getresponse().status

    def behind_a_slow_sender(http, other):
        """A body that is never finished fills the queue of the worker that `http` reaches."""
        rows = np.zeros((100_000, 4), np.float32)
        with closing(HTTPConnection(urlsplit(pair.url).netloc)) as slow:
            with paused(other):
                slow.request("GET", "/v2")
                slow.getresponse().read()
            headers = {"Content-Length": "10000000", "Inference-Header-Content-Length": "100"}
            slow.request("POST", "/v2/models/example/infer", bytes(9_000_000), headers)
            eventually(lambda: metric(http, "sparse8_queue_bytes") >= 9_000_000)
            status = http.post(f"/v2/models/{sound}/infer", **request_of(rows, binary=True))
        eventually(lambda: metric(http, "sparse8_queue_bytes") == 0)
        return status.status_code

    (folder := Path(pair.store, "models", name)).mkdir()
    (folder / "1.safetensors").write_bytes(file_of(marked(1)))
    (folder / "2.safetensors").write_bytes(b"damaged")
    sound, statuses = f"{name}/versions/1", Counter()
    with to_each_worker(pair) as both:
        for _ in both:
            statuses[too_large()] += 1  # before any worker has heard of the model
        for http in both:
            statuses[ask(http, sound).status_code] += 1
            statuses[post(http, sound, np.zeros(5, np.float32)).status_code] += 1
            statuses[ask(http, name).status_code] += 1
            statuses[ask(http, f"{name}/versions/3").status_code] += 1
        for http, other in zip(both, worker_ids(pair)[:-3:-1], strict=True):
            statuses[behind_a_slow_sender(http, other)] += 1
        with dial(pair) as rpc:
            assert refusal_of(rpc.infer, name, np.zeros(4, np.float32))[0] == "DATA_LOSS"
        assert statuses == {200: 2, 400: 2, 404: 2, 413: 2, 500: 2, 503: 2}
        for http in both:
            assert shown(http) == in_statistics(http) == [(2, 6), (0, 3)]
            assert metric(http, "sparse8_request_seconds_count", model=name) == 2
            assert metric(http, "sparse8_model_failures_total", model=name) == 9


def test_a_network_is_staged_promoted_and_rolled_back_with_no_failed_call(pair, name):
    done, seen = threading.Event(), []

    def over_http():
        with sparse8_client.Client(pair.url, retries=0) as client:
            return client.infer(name, FEED)["scores"].tobytes()

    def over_grpc():
        with dial(pair) as rpc:
            return rpc.infer(name, FEED)["scores"].tobytes()

    def keep_calling(call):
        while not done.is_set():
            seen.append(call())

    with sparse8_client.Client(pair.url) as client, ThreadPoolExecutor() as pool:
        client.upload(name, lookup(seed=1), format="onnx")
        old = over_http()
        callers = [pool.submit(keep_calling, call) for call in (over_http, over_grpc)]
        try:
            client.upload(f"{name}.staging", lookup(seed=2), format="onnx")
            new = client.infer(f"{name}.staging", FEED)["scores"].tobytes()
            assert set(seen) == {old} != {new}
            assert client.promote(f"{name}.staging", name)["version"] == "2"
            assert over_http() == over_grpc() == new
            assert client.promote(name, name, version=1)["version"] == "3"
            assert over_http() == over_grpc() == old
        finally:
            done.set()
    for caller in callers:
        caller.result()
    assert set(seen) == {old, new}


def test_swaps_and_killed_workers_give_no_stale_answer_and_lose_no_upload(pair):
    assert Churn(pair, names=4).run(swaps=12, kills=2)["answers"]


def test_the_budgets_are_divided():
    share = share_of(Settings(workers=4, threads=8, max_memory="4MB", max_queue_bytes="2MB"))
    assert (share.threads, share.max_memory, share.max_queue_bytes) == (2, 10**6, 500_000)
    assert share.max_uploads == 1


def test_a_worker_that_cannot_start_is_one_line_of_error(tmp_path):
    (tmp_path / "file").touch()
    command = [*COMMAND, "--port=0", "--workers=2", f"--store={tmp_path / 'file'}"]
    ended = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, line[:14]) == (1, "error: --store")


def test_a_supervisor_whose_workers_cannot_start_again_exits_with_the_cause(tmp_path):
    impatient = with_patch(
        "from sparse8_service.workers import supervisor as s; s._MAX_FAILED_STARTS = 1"
    )
    store = tmp_path / "store"
    with running_server("--workers=2", "--store", store, prefix=impatient) as server:
        store.rename(tmp_path / "moved")
        store.touch()
        for pid in worker_ids(server):
            os.kill(pid, signal.SIGKILL)
        assert server.process.wait(120) == 1
        assert server.output().splitlines()[-1].startswith("error: --store")


def test_workers_end_when_their_supervisor_is_killed():
    with running_server("--workers=2") as server:
        workers = [psutil.Process(pid) for pid in worker_ids(server)]
        server.process.kill()
        eventually(lambda: not any(map(_is_alive, workers)))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_sigterm_drains_every_worker(pair):
    """It ends the module's server, so it comes last."""
    body = request_of(np.zeros(8, np.float32))["content"]
    head = f"POST /v2/models/example/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
    address, workers = (urlsplit(pair.url).hostname, urlsplit(pair.url).port), worker_ids(pair)[-2:]
    connections = []
    for other in workers:
        with paused(other):
            connections.append(connection := socket.create_connection(address, 60))
            connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert connection.recv(1000).startswith(b"HTTP/1.1 100")
    pair.process.terminate()

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(address)

    eventually(is_closed)
    for connection in connections:
        with connection:
            connection.sendall(body)
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    assert pair.process.wait(30) == 0
    assert not any(map(psutil.pid_exists, workers))
    assert "Traceback" not in pair.output()
