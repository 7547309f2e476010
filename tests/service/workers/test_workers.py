import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import sparse8_client
from sparse8_service.process.settings import Settings
from sparse8_service.workers.worker import share_of
from tests.servers import COMMAND, clean_environment, eventually, running_server
from tests.service.calls import ask, connect, mark_of, marked, metric, request_of, upload
from tests.service.grpc.calls import dial
from tests.service.lookups import FEED, lookup
from tests.service.workers.churn import Churn, replace_a_worker, worker_ids


@pytest.fixture(scope="module")
def pair():
    with running_server("--workers=2", "--grpc-port=0", "--example") as server:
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
