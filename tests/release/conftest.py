"""Four servers, which between them take every setting once as a flag and once as a variable."""

import socket
import sys

import pytest

from tests.release.harness import serving

OPEN = {
    "--no-auth": True,
    "--allowed-hosts": "one.test,two.test",
    "--example": True,
    "--log-level": "debug",
    "--threads": 2,
}
GUARDED = {
    # Only Linux has a second loopback address to tell from the default.
    "--host": "127.0.0.2" if sys.platform == "linux" else "127.0.0.1",
    "--api-key": "all-key",
    "--infer-key": "infer-key",
    "--max-memory": 1,
    "--max-body-bytes": "200kB",
    "--max-inflated-bytes": "300KiB",
    "--max-json-bytes": "50kB",
    "--max-infer-json-bytes": "20kB",
    "--max-json-depth": 8,
    "--max-features": 1000,
    "--max-layers": 3,
    "--max-output-bytes": "40MB",
    "--max-queue-bytes": "1MiB",
    "--max-uploads": 1,
}


def guarded(folder, given_as, **variables):
    with socket.create_server((GUARDED["--host"], 0)) as probe:
        host, port = probe.getsockname()
    with serving(folder, GUARDED | {"--port": port}, given_as, **variables) as server:
        assert server.url == f"http://{host}:{port}"
        yield server


@pytest.fixture(scope="package")
def open_by_flags(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("open"), OPEN) as server:
        yield server


@pytest.fixture(scope="package")
def open_by_variables(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("open"), OPEN, "variables") as server:
        yield server


@pytest.fixture(scope="package")
def guarded_by_flags(tmp_path_factory):
    # The flag must win over this variable.
    yield from guarded(tmp_path_factory.mktemp("guarded"), "flags", SPARSE8_MAX_LAYERS=100)


@pytest.fixture(scope="package")
def guarded_by_variables(tmp_path_factory):
    yield from guarded(tmp_path_factory.mktemp("guarded"), "variables")


@pytest.fixture
def served(open_by_flags):
    """A server with no key and the default limits. Leave `ffn` and `FfN` as they are."""
    return open_by_flags
