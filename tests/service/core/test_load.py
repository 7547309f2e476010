import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.servers import eventually, running_server
from tests.service.calls import (
    assert_refused,
    connect,
    infer,
    mark_of,
    marked,
    metric,
    output_of,
    post,
    request_of,
    upload,
)
from tests.service.core.holding import new_hold


def test_500_swaps_under_load_fail_no_request_and_leave_memory_flat():
    names, channels = [f"m{index}" for index in range(10)], 30_000
    done = threading.Event()

    def swap(mark):
        response = upload(http, names[mark % 10], marked(mark, channels))
        assert response.status_code == 201
        return response.json()["layers"][0]["bytes"]

    def call_until_done():
        while not done.is_set():
            for index, name in enumerate(names):
                assert mark_of(http, name) % 10 == index

    with running_server() as server, connect(server) as http, ThreadPoolExecutor(54) as pool:
        process = psutil.Process(server.process.pid)
        each = max(pool.map(swap, range(10)))
        callers = [pool.submit(call_until_done) for _ in range(2)]
        try:
            list(pool.map(swap, range(10, 160)))
            warm = process.memory_info().rss
            list(pool.map(swap, range(160, 510)))
        finally:
            done.set()
        for caller in callers:
            caller.result()
        eventually(lambda: metric(http, "sparse8_model_bytes") == 10 * each)
        assert process.memory_info().rss - warm < 350 * each / 10


def test_64_clients_with_their_own_parameters_get_their_solo_answers(http, name):
    upload(http, name, random_state(2048, 1024, sparsity=0.5))

    def call(index):
        dtype, parameters = [
            ("u1", PAIRS | {"input_zero_point": index, "output_scale": 1 + index / 8}),
            ("u1", PAIRS | {"input_scale": 0.01 * index, "activation": "relu"}),
            ("i1", {"input_scale": 0.1, "input_zero_point": -index, "activation": "gelu"}),
            ("f4", {"dynamic": "row" if index % 8 == 3 else "tensor"}),
        ][index % 4]
        x = random_input(1 + index % 9, 1024, dtype=dtype, seed=index)
        if index == 63:
            x[0, 0] = np.nan  # and its neighbours must not share its error
        response = post(http, name, x, True, **parameters)
        return response.status_code, response.content

    solo = [call(index) for index in range(64)]
    assert [status for status, _ in solo] == [200] * 63 + [400]
    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(call, range(64))) == solo


class HalfSent:
    """A request that stays in flight until the test sends its last byte."""

    def __init__(self, server, name, x):
        self.body = request_of(x)["content"]
        self.connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60)
        head = f"POST /v2/models/{name}/infer HTTP/1.0\r\nContent-Length: {len(self.body)}\r\n\r\n"
        self.connection.sendall(head.encode() + self.body[:-1])

    def finish(self):
        with self.connection:
            self.connection.sendall(self.body[-1:])
            return json.loads(self.connection.makefile("rb").read().partition(b"\r\n\r\n")[2])


@pytest.fixture(scope="module")
def small_queue():
    with (
        new_hold() as hold,
        running_server("--max-queue-bytes=1MB", prefix=hold.prefix) as server,
        connect(server) as server.http,
    ):
        server.hold = hold
        upload(server.http, "m", marked(5))
        upload(server.http, "slow", *[random_state(1024, 1024, sparsity=0, **PAIRS)] * 16)
        yield server


def test_a_full_queue_answers_503_and_a_client_that_leaves_frees_it(small_queue):
    http, x = small_queue.http, np.zeros((40_000, 4), np.float32)
    held = HalfSent(small_queue, "m", x)
    eventually(lambda: metric(http, "sparse8_queue_bytes") == len(held.body) - 1)
    refused = post(http, "m", x, binary=True)
    assert_refused(refused, 503, "overloaded", "max_queue_bytes")
    assert refused.headers["retry-after"] == "1"
    assert mark_of(http, "m") == 5

    held.connection.close()
    eventually(lambda: metric(http, "sparse8_queue_bytes") == 0)
    assert infer(http, "m", x, binary=True).shape == (40_000, 1)


def test_an_output_that_is_not_yet_read_stays_in_the_queue(small_queue):
    http = small_queue.http
    upload(http, "wide", marked(5, channels=10_000))
    request = request_of(np.zeros((2000, 4), np.float32), binary=True)
    with http.stream("POST", "/v2/models/wide/infer", **request) as response:
        assert metric(http, "sparse8_queue_bytes") > 80_000_000
        response.read()
    assert (output_of(response) == 5).all()
    eventually(lambda: metric(http, "sparse8_queue_bytes") == 0)


def test_overload_gets_503_while_liveness_answers(small_queue):
    http, x = small_queue.http, random_input(128, 1024)  # one such call takes most of the queue
    expected = infer(http, "slow", x, binary=True)
    eventually(lambda: metric(http, "sparse8_queue_bytes") == 0)
    with ThreadPoolExecutor(16) as pool, small_queue.hold.calls():
        admitted = pool.submit(post, http, "slow", x, True)
        eventually(small_queue.hold.has_a_call)
        flood = [pool.submit(post, http, "slow", x, True) for _ in range(15)]
        assert http.get("/v2/health/live", timeout=10).status_code == 200
        for call in flood:
            assert_refused(call.result(), 503, "overloaded", "max_queue_bytes")
    assert_same(output_of(admitted.result()), expected)


def test_the_server_answers_while_a_long_call_computes(small_queue):
    http, x = small_queue.http, random_input(2048, 1024)
    eventually(lambda: metric(http, "sparse8_queue_bytes") == 0)
    with ThreadPoolExecutor() as pool, small_queue.hold.calls():
        call = pool.submit(infer, http, "slow", x, True)
        eventually(small_queue.hold.has_a_call)
        assert http.get("/v2/health/live", timeout=10).status_code == 200
        assert metric(http, "sparse8_queue_bytes") > 2 * x.nbytes
        assert not call.done()
    assert call.result().shape == x.shape


def test_an_unread_download_counts_against_uploads():
    flags = "--max-uploads=1", "--max-body-bytes=40MB"
    with running_server(*flags) as server, connect(server) as http:
        large = random_state(4096, 4096, sparsity=0)
        upload(http, "large", large).raise_for_status()
        with http.stream("GET", "/v2/models/large/weights?format=safetensors") as response:
            assert_refused(upload(http, "second", large), 503, "overloaded", "max_uploads")
            response.read()
        eventually(lambda: upload(http, "second", large).is_success)


def test_sigterm_finishes_the_work_in_flight():
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) != 0

    with running_server() as server, connect(server) as http, ThreadPoolExecutor() as pool:
        upload(http, "m", marked(5))
        inference = HalfSent(server, "m", np.zeros(4, np.float32))
        eventually(lambda: metric(http, "sparse8_queue_bytes"))
        replacement = pool.submit(upload, http, "m", marked(6))
        eventually(lambda: mark_of(http, "m") == 6)
        server.process.terminate()
        eventually(refuses_connections)
        assert inference.finish()["outputs"][0]["data"] == [6]
        assert replacement.result().status_code == 201
        assert server.process.wait(60) == 0
