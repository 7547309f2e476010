"""The store's layout, and the orders of events that no process test can force."""

import os
import shutil
from pathlib import Path

import pytest

from sparse8_service.example import REQUEST, STATE
from sparse8_service.registry.store import open_store, versions
from sparse8_service.registry.store.directory import Directory
from sparse8_service.registry.store.versions import Listing, Store
from tests.servers import running_server
from tests.service.calls import connect, mark_of, marked, upload

# Written by release 0.1.0. Never change it; a new layout gets a fixture of its own.
RELEASED = Path(__file__).parent / "fixtures" / "store-1"


def files_under(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def test_a_released_store_still_serves(tmp_path):
    store = shutil.copytree(RELEASED, tmp_path / "store")
    with running_server("--store", store) as server, connect(server) as http:
        listed = [(m["name"], m["version"]) for m in http.get("/v2/models").json()["models"]]
        assert listed == [("FfN", "1"), ("ffn", "2")]
        assert mark_of(http, "ffn") == 2
        assert http.get("/v2/models/FfN/weights").json() == STATE
        answer = http.post("/v2/models/FfN/infer", json=REQUEST).json()
        assert answer["outputs"][0]["data"] == [159, 58, 202]
        assert upload(http, "ffn", marked(4)).json()["version"] == "4"


def test_this_release_writes_the_released_layout(tmp_path):
    store = open_store(str(tmp_path))
    for name, data in (("ffn", b"1"), ("ffn", b"2"), ("ffn", b"3"), ("FfN", b"1")):
        store.publish(name, data)
    store.delete("ffn", 1)
    store.delete("ffn", 3)
    assert set(files_under(tmp_path)) == set(files_under(RELEASED)) - {"models/ffn/1.deleted"}


@pytest.fixture
def events(monkeypatch):
    """The inode of everything that is synced, and "link" for each link, in order."""
    seen, fsync, link = [], os.fsync, os.link
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), seen.append(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), seen.append("link")))
    return seen


def test_a_file_is_synced_then_linked_then_its_folders_are_synced(tmp_path, events):
    root = tmp_path / "new"
    store = open_store(str(root))
    assert events == [tmp_path.stat().st_ino, root.stat().st_ino]

    events.clear()
    store.publish("m", b"data")
    file, folder, models = (
        (root / path).stat().st_ino for path in ("models/m/1.safetensors", "models/m", "models")
    )
    assert events[-4:] == [file, "link", folder, models]

    events.clear()
    assert not store.publish("m", b"data").created
    assert events == [folder, models]

    events.clear()
    store.delete("m", None)
    assert events[1:] == ["link", folder, models]


class Interrupted(Directory):
    """Lets something happen between a publisher's listing and its first write of a version."""

    def __init__(self, root, interruption):
        super().__init__(root)
        self.interruptions = [interruption]

    def create(self, key, data):
        if self.interruptions and data:
            self.interruptions.pop()()
        return super().create(key, data)


def test_the_loser_of_a_race_takes_the_next_number(tmp_path):
    other = open_store(str(tmp_path))
    store = Store(Interrupted(tmp_path, lambda: other.publish("m", b"theirs")))
    assert store.publish("m", b"ours").version == 2
    assert (store.read("m", 1), store.read("m", 2)) == (b"theirs", b"ours")


def test_a_retried_write_is_recognised(tmp_path):
    other = open_store(str(tmp_path))
    store = Store(Interrupted(tmp_path, lambda: other.publish("m", b"ours")))
    assert store.publish("m", b"ours").version == 1
    assert store.listing("m").live == [1]


def test_a_number_taken_and_deleted_meanwhile_is_not_reused(tmp_path):
    other = open_store(str(tmp_path))
    store = Store(Interrupted(tmp_path, lambda: (other.publish("m", b"x"), other.delete("m", 1))))
    assert store.publish("m", b"ours").version == 2
    assert files_under(tmp_path) == ["models/m/1.deleted", "models/m/2.safetensors"]


def test_one_tombstone_a_name_remains_and_no_number_returns(tmp_path):
    store = open_store(str(shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)))
    for version in range(4, 10):
        assert store.publish("ffn", b"%d" % version).version == version
        if version % 2:
            store.delete("ffn", version)
    assert store.listing("ffn") == Listing(frozenset({2, 4, 6, 8}), frozenset({9}))
    store.delete("ffn", None)
    assert files_under(tmp_path / "models/ffn") == ["9.deleted"]
    assert store.publish("ffn", b"again").version == 10


def churn(store):
    for data in b"x", b"y":
        store.delete("m", store.publish("m", data).version)


def test_no_tombstone_is_swept_from_under_a_slow_writer(tmp_path):
    """Even if it is killed just after its write."""

    class Killed(Interrupted):
        def create(self, key, data):
            created = super().create(key, data)
            if data:
                raise SystemExit
            return created

    other = open_store(str(tmp_path))
    with pytest.raises(SystemExit):
        Store(Killed(tmp_path, lambda: churn(other))).publish("m", b"ours")
    assert other.listing("m").live == []
    (notice,) = tmp_path.glob("models/m/*.writing")
    os.utime(notice, (0, 0))
    churn(other)
    assert files_under(tmp_path) == ["models/m/4.deleted"]


def test_a_writer_that_outlasts_its_notice_takes_a_new_number(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "NOTICE_SECONDS", -1)
    store = Store(Interrupted(tmp_path, lambda: churn(open_store(str(tmp_path)))))
    assert store.publish("m", b"ours").version == 3
    assert store.listing("m").live == [3]


def test_only_abandoned_drafts_are_swept_and_strangers_are_ignored(tmp_path):
    open_store(str(tmp_path)).publish("m", b"data")
    kept = ["drafts/" + "a" * 32, "drafts/notes", "models/.DS_Store", "models/m/2.safetensors~"]
    for path in (*kept, "drafts/" + "b" * 32):
        (tmp_path / path).touch()
    for old in ("b" * 32, "notes"):
        os.utime(tmp_path / "drafts" / old, (0, 0))
    catalog = open_store(str(tmp_path)).catalog()
    assert {name: list(versions) for name, versions in catalog.items()} == {"m": [1]}
    assert files_under(tmp_path) == sorted([*kept, "models/m/1.safetensors"])
