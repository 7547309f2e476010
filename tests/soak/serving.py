"""Servers that start in a fraction of a second, and models whose answers tell them apart."""

import multiprocessing
import time
from contextlib import contextmanager, suppress

import httpx

from sparse8 import formats
from sparse8_service.launch import launch
from sparse8_service.process.settings import Settings
from tests.runtime.network.graphs import state_of
from tests.service.calls import file_of, marked

NETWORK = """marked (float[4] input) => (float[channels] output) {
    y = LAYER a (input)
    output = Abs(y)
}"""
DAY = 86_400


@contextmanager
def forked_server(store, port):
    """A ready server, which the end of the block kills, and a client of it."""
    settings = Settings(
        store=str(store), port=port, log_level="error", max_load_seconds=DAY, max_call_seconds=DAY
    )
    process = multiprocessing.get_context("fork").Process(target=launch, args=[settings])
    process.start()
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, verify=False) as http:
            while not _is_ready(http):
                assert process.is_alive()
                time.sleep(0.05)
            yield process, http
    finally:
        process.kill()
        process.join()


def _is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/v2/health/ready").is_success


def put_marked(http, name, mark, channels=1, network=False):
    """Upload a chain or a network that answers `mark`, and return its version."""
    layer = marked(mark, channels)
    if network:
        content = formats.write(state_of(NETWORK, layers={"a": layer}), "safetensors")
    else:
        content = file_of(layer)
    response = http.put(f"/v2/models/{name}?format=safetensors", content=content)
    assert response.is_success, response.text
    return int(response.json()["version"])
