"""What the tests of the container, the clusters and the installed package have in common."""

import random
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np

from sparse8 import Network
from tests import reference
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.runtime.network.graphs import encoder, meaning, tokens
from tests.servers import eventually

ROOT = Path(__file__).parent.parent


class Job:
    """The main job: a seeded layer to upload, and the exact answer that it must give."""

    BATCHES = (1, 40)  # one kernel serves a few rows, another many

    def __init__(self, name, seed=0, shape=(96, 200)):
        self.name = name
        self.state = random_state(*shape, seed=seed)
        self.x = random_input(max(self.BATCHES), shape[1])
        self.expected = reference.call(self.state, self.x, **PAIRS)

    def upload(self, client):
        return client.upload(self.name, self.state)

    def check(self, client):
        for rows in self.BATCHES:
            answer = client.infer(self.name, self.x[:rows], **PAIRS)
            assert_same(answer, self.expected[:rows])


class NetworkJob:
    """A small transformer, which needs ONNX Runtime and our attention and layer norm."""

    BATCHES = (1, 3)

    def __init__(self, name):
        self.name = name
        self.state = encoder()
        self.inputs = [tokens(batch, 9) for batch in self.BATCHES]
        self.expected = [meaning(self.state, inputs) for inputs in self.inputs]

    def upload(self, client):
        return client.upload(self.name, Network(self.state))

    def check(self, client):
        for inputs, expected in zip(self.inputs, self.expected, strict=True):
            answer = client.infer(self.name, inputs)
            assert answer.keys() == expected.keys()
            for name, output in answer.items():
                np.testing.assert_allclose(output, expected[name], rtol=2e-5, atol=2e-5)


def run(*command, **options):
    """A command's standard output. A failure shows all that it printed."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def free_port():
    """Below the ephemeral range, so that no connection takes it before the server starts."""
    for port in random.SystemRandom().sample(range(20000, 30000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


def wait_for(condition, *processes):
    """Poll until `condition()` holds, giving up at once if one of the processes ends."""

    def holds():
        for process in processes:
            assert process.poll() is None, f"{process.args} ended with {process.returncode}"
        return condition() or time.sleep(0.2)  # leave the cores to what is starting

    eventually(holds, 280)


def wait_until_ready(url, *processes):
    wait_for(lambda: answers(f"{url}/v2/health/ready"), *processes)
