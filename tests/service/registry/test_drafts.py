"""What a killed writer leaves in a directory store."""

import fcntl
from pathlib import Path

import httpx
import pytest

from sparse8_service.registry.store.directory import Directory
from tests.layers import random_state
from tests.servers import running_server, with_patch
from tests.service.calls import connect, upload

DIES_BEFORE_PUBLISHING = """
import os, signal
from sparse8_service.registry.store import directory

link, die = directory._link, lambda: os.kill(os.getpid(), signal.SIGKILL)
directory._link = lambda draft, path: die() if draft.stat().st_size else link(draft, path)
"""


def test_a_server_that_is_running_removes_a_killed_ones_draft(server, name):
    drafts, layer = Path(server.store, "drafts"), random_state(8, 8)
    dying = running_server("--store", server.store, prefix=with_patch(DIES_BEFORE_PUBLISHING))
    with dying as other, connect(other) as http, pytest.raises(httpx.TransportError):
        upload(http, name, layer)
    (left,) = drafts.iterdir()
    with connect(server) as http:
        assert upload(http, name, layer).is_success
    assert not left.exists()


def test_a_dead_writers_draft_goes_at_the_next_write_and_a_live_ones_stays(tmp_path):
    store, drafts = Directory(tmp_path), tmp_path / "drafts"
    drafts.mkdir()
    dead, live, unlocked = (
        drafts / name for name in (f"{0:032}.locked", f"{1:032}.locked", "2" * 32)
    )
    for draft in dead, live, unlocked:
        draft.write_bytes(b"half of a model")
    with live.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert store.create("m/1.safetensors", b"a model")
        assert set(drafts.iterdir()) == {live, unlocked}
    Directory(tmp_path)
    assert set(drafts.iterdir()) == {unlocked}  # an earlier release may still be writing it
