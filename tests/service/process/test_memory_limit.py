import logging
import math

import pytest

from sparse8_service.process.memory_limit import fit_to_memory, memory_limit, peak_bytes
from sparse8_service.process.settings import GiB, MiB, Settings
from tests.servers import running_server, with_patch
from tests.service.calls import assert_refused, connect, mark_of, marked, upload


@pytest.mark.parametrize(
    ("own", "files", "limit"),
    [
        ("0::/", {"memory.max": "max\n"}, math.inf),
        ("0::/a/b", {"a/b/memory.max": "4096\n", "a/memory.max": "1024\n"}, 1024),
        ("4:memory:/outside\n3:cpu:/", {"memory/memory.limit_in_bytes": "2048\n"}, 2048),
        ("3:cpu:/", {"cpu/memory.limit_in_bytes": "1"}, math.inf),
    ],
)
def test_the_limit_is_the_tightest_of_the_cgroup_and_its_parents(tmp_path, own, files, limit):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path, tmp_path / "own") == limit


def test_a_system_without_cgroups_keeps_the_defaults(tmp_path):
    assert fit_to_memory(Settings(), memory_limit(tmp_path, tmp_path / "own")) == Settings()


@pytest.mark.parametrize("given", [{}, {"max_memory": "64MiB"}, {"max_uploads": 3}])
@pytest.mark.parametrize("limit", [512 * MiB, GiB, 4 * GiB, 8 * GiB])
def test_the_limits_fill_the_memory_and_given_ones_stay(given, limit):
    settings = Settings(**given)
    fitted = fit_to_memory(settings, limit)
    assert 0.9 * limit < peak_bytes(fitted) <= limit
    assert all(getattr(fitted, name) == getattr(settings, name) for name in given)


def test_a_given_limit_that_cannot_fit_is_a_warning_and_starves_no_other(caplog):
    with caplog.at_level(logging.WARNING, "sparse8"):
        fitted = fit_to_memory(Settings(max_memory="4GiB"), 4 * GiB)
    assert caplog.messages == ["the limits allow more than fits memory"]
    assert fitted.max_memory == 4 * GiB
    assert fitted.max_body_bytes > 50 * MiB


def test_a_server_in_a_small_container_refuses_what_would_not_fit():
    small = "import sparse8_service.process.memory_limit as m; m.memory_limit = lambda: 400 * 2**20"
    with running_server(prefix=with_patch(small)) as server, connect(server) as http:
        (event,) = (each for each in server.events() if "lowered" in each["event"])
        response = http.put("/v2/models/m?format=onnx", content=bytes(event["max_body_bytes"] + 1))
        assert_refused(response, 413, "too_large", str(event["max_body_bytes"]))
        upload(http, "m", marked(1))
        assert mark_of(http, "m") == 1
