"""Swaps models and kills workers under load. As a program, it does so at full size."""

import itertools
import json
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx
import numpy as np

from tests.servers import eventually, running_server
from tests.service.calls import JSON_LENGTH, ask, connect, mark_of, marked, output_of, upload
from tests.service.grpc.calls import dial, outputs_of, request_of

CHANNELS = 64
# A new connection may reach another worker.
CALLS_A_CONNECTION = 20


def worker_ids(server):
    """The process id of each worker that has ever been ready, oldest first."""
    return [event["pid"] for event in server.events() if event["event"] == "worker ready"]


def replace_a_worker(server):
    """Kill the older of two workers, and wait for the one that takes its place."""
    before = worker_ids(server)
    os.kill(before[-2], signal.SIGKILL)
    eventually(lambda: len(worker_ids(server)) > len(before), 120)


class Churn:
    """Each upload of a name answers a higher mark than the one before."""

    def __init__(self, server, names):
        self.server = server
        self.names = [f"churn{index}" for index in range(names)]
        self.answered = {name: {} for name in self.names}  # version: mark
        self.floor = dict.fromkeys(self.names, 0)
        self.seen = set()
        self.done = threading.Event()

    def swap(self, name, mark):
        for _ in range(100):
            try:
                with connect(self.server) as http:
                    response = upload(http, name, marked(mark, CHANNELS)).raise_for_status()
            except httpx.TransportError:  # its worker was killed
                continue
            self.answered[name][response.json()["version"]] = self.floor[name] = mark
            return
        raise AssertionError("no worker takes an upload")

    def keep_calling(self, calls):
        outcomes, names = Counter(), itertools.cycle(self.names)
        while not self.done.is_set():
            try:
                with calls(self.server) as call:
                    for name in itertools.islice(names, CALLS_A_CONNECTION):
                        floor = self.floor[name]
                        version, y = call(name)
                        (mark,) = np.unique(y)
                        assert y.shape == (CHANNELS,)
                        assert mark >= floor, f"{name} answered {mark} after {floor} was uploaded"
                        self.seen.add((name, version, int(mark)))
                        outcomes["answers"] += 1
            except httpx.TransportError:
                outcomes["broken connections"] += 1
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAVAILABLE
                assert not error.trailing_metadata(), "the server itself refused"
                outcomes["broken connections"] += 1
        return outcomes

    def run(self, swaps, kills):
        for name in self.names:
            self.swap(name, 0)
        marks = range(1, swaps // len(self.names) + 1)

        def keep_swapping(name):
            for mark in marks:
                self.swap(name, mark)

        with ThreadPoolExecutor(len(self.names) + 4) as pool:
            callers = [
                pool.submit(self.keep_calling, each) for each in (_over_http, _over_grpc) * 2
            ]
            writers = [pool.submit(keep_swapping, name) for name in self.names]
            try:
                for kill in range(kills):
                    while sum(self.floor.values()) < swaps * kill / kills:
                        assert not any(each.done() and each.result() for each in writers)
                        self.done.wait(0.05)
                    replace_a_worker(self.server)
                for writer in writers:
                    writer.result()
            finally:
                self.done.set()
        self.check_versions(len(marks) + 1)
        return sum((caller.result() for caller in callers), Counter())

    def check_versions(self, count):
        for name, version, mark in self.seen:
            assert self.answered[name][version] == mark
        with connect(self.server) as http:
            for name, marks in self.answered.items():
                assert len(marks) == count
                assert {v: mark_of(http, f"{name}/versions/{v}") for v in marks} == marks


@contextmanager
def _over_http(server):
    def call(name):
        response = ask(http, name)
        y = output_of(response)
        return json.loads(response.content[: int(response.headers[JSON_LENGTH])])[
            "model_version"
        ], y

    with connect(server) as http:
        yield call


@contextmanager
def _over_grpc(server):
    def call(name):
        response = rpc.ModelInfer(**request_of(name, np.zeros(4, np.float32)))
        return response.model_version, outputs_of(response)["output"]

    with dial(server) as rpc:
        yield call


if __name__ == "__main__":
    with running_server("--workers=2", "--grpc-port=0") as running:
        counts = Churn(running, names=3).run(swaps=300, kills=20)
    print(f"300 swaps and 20 killed workers: no stale, wrong or lost version; {dict(counts)}")
