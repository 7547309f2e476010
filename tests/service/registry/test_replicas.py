"""Once an upload or delete is answered, every replica that reaches the store serves the result."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sparse8_service.registry.store.directory import Directory
from sparse8_service.registry.store.versions import Store
from tests.servers import eventually, running_server
from tests.service.calls import ask, assert_refused, connect, mark_of, marked, metric, upload

STALENESS = "sparse8_store_staleness_seconds"


@pytest.fixture(scope="module")
def replica(server, tmp_path_factory):
    """A second server, which reaches the first one's store through a link."""
    link = tmp_path_factory.mktemp("replica") / "store"
    link.symlink_to(server.store)
    with running_server("--store", link) as running, connect(running) as running.http:
        running.link = link
        yield running


def test_each_answered_write_shows_at_once_on_the_other(http, replica):
    def story(index):
        name = f"story{index}"
        writer, reader = (http, replica.http) if index % 2 else (replica.http, http)
        assert ask(reader, name).status_code == 404
        for mark in (1, 2, 3):
            upload(writer, name, marked(mark))
            assert mark_of(reader, name) == mark
        writer.delete(f"/v2/models/{name}/versions/3")
        assert mark_of(reader, name) == 2
        writer.delete(f"/v2/models/{name}")
        assert ask(reader, name).status_code == ask(reader, f"{name}/versions/2").status_code == 404

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(story, range(6)))


def test_a_replica_that_was_paused_does_not_trust_its_old_lease(http, replica, name):
    upload(http, name, marked(1))
    assert mark_of(replica.http, name) == 1
    replica.process.send_signal(signal.SIGSTOP)
    try:
        upload(http, name, marked(2))
    finally:
        replica.process.send_signal(signal.SIGCONT)
    assert mark_of(replica.http, name) == 2


def test_a_repeated_delete_waits_for_the_other_too(server, replica, http, name):
    upload(http, name, marked(1))
    assert mark_of(replica.http, name) == 1
    Store(Directory(Path(server.store))).delete(name, None)  # by a replica that then died
    assert http.delete(f"/v2/models/{name}").status_code == 404
    assert ask(replica.http, name).status_code == 404


def test_racing_uploads_get_distinct_versions(http, replica, name):
    def race(mark):
        return upload((http, replica.http)[mark % 2], name, marked(mark)).json()["version"]

    with ThreadPoolExecutor(16) as pool:
        numbers = list(pool.map(race, range(16)))
    assert sorted(map(int, numbers)) == list(range(1, 17))
    assert [mark_of(http, f"{name}/versions/{number}") for number in numbers] == list(range(16))
    assert mark_of(http, name) == mark_of(replica.http, name) == numbers.index("16")


def test_without_its_store_a_replica_serves_what_it_has_loaded(server, http, replica, name):
    cut_off = replica.http
    upload(http, name, marked(1))
    assert (mark_of(cut_off, name), metric(cut_off, STALENESS)) == (1, 0)
    replica.link.unlink()
    try:
        upload(http, name, marked(2))
        eventually(lambda: metric(cut_off, STALENESS) > 1)
        assert mark_of(cut_off, name) == 1
        assert cut_off.get("/v2/health/ready").status_code == 200
        assert cut_off.get(f"/v2/models/{name}").json()["versions"] == ["1"]
        for response in (
            upload(cut_off, name, marked(3)),
            cut_off.delete(f"/v2/models/{name}"),
            ask(cut_off, "not-loaded"),
        ):
            assert_refused(response, 503, "store_unavailable")
    finally:
        replica.link.symlink_to(server.store)
    eventually(lambda: metric(cut_off, STALENESS) == 0)
    assert mark_of(cut_off, name) == 2
