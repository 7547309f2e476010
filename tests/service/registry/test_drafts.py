"""What a killed writer leaves in a directory store."""

import fcntl

from sparse8_service.registry.store.directory import Directory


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
