"""Versions and tombstones. This layout is a released format:

    models/ffn/1.deleted        an empty tombstone, which keeps the number from being used again
    models/ffn/2.safetensors    a live version
    models/ffn/<hex>.writing    an empty notice that an upload is in progress
    models/ffn=5/1.safetensors  the model "FfN"

Some disks ignore case, so a folder is the name in lower case. If the name has capitals, "=" and a
hexadecimal mask follow, with bit i set where character i is a capital.

Replicas coordinate only through create-if-absent. Every method blocks.

The highest tombstone keeps every lower number from being chosen. A lower tombstone only stops a
writer that chose its number earlier and is still writing. A writer posts a notice before it
chooses, so a delete that then finds no notice sweeps the lower tombstones.
"""

import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from sparse8_service.errors import StoreError

NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_KEY = re.compile(
    r"(?P<folder>[a-z0-9._-]+(=[0-9a-f]+)?)/(?P<version>[1-9][0-9]*)\.(?P<kind>safetensors|deleted)"
)
_NOTICE = ".writing"
# An older notice is a dead writer's. Not a setting: replicas of every release must agree on it.
NOTICE_SECONDS = 3600
# What a delete may sweep beyond the tombstones that it adds, so that a backlog doesn't stall it.
EXTRA_SWEEPS = 100


class Details(NamedTuple):
    size: int
    #: In seconds since 1970, on the store's own clock.
    written_at: float


class Files(Protocol):
    """Immutable files under `models/`, keyed "folder/file". Failures raise `StoreError`."""

    def keys(self, folder: str | None) -> list[str]:
        """The keys in one folder, or in all."""

    def details(self, folder: str | None) -> dict[str, Details]:
        """The same keys, each with its details."""

    def size(self, key: str) -> int | None:
        """The file's length, or None if it is absent."""

    def read(self, key: str) -> bytes | None:
        """The file, or None if it is absent."""

    def holds(self, key: str, data: bytes) -> bool:
        """Whether the file is durable and equal to `data`."""

    def create(self, key: str, data: bytes) -> bool:
        """Write the whole file durably, or return False if it exists."""

    def remove(self, key: str) -> None:
        """Remove the file if it exists."""


@dataclass(frozen=True)
class Listing:
    """One name's versions."""

    stored: frozenset[int]
    deleted: frozenset[int]

    @classmethod
    def of(cls, keys: Iterable[str]) -> "Listing":
        found: dict[str, set[int]] = {"safetensors": set(), "deleted": set()}
        for match in filter(None, map(_KEY.fullmatch, keys)):
            found[match["kind"]].add(int(match["version"]))
        return cls(frozenset(found["safetensors"]), frozenset(found["deleted"]))

    @property
    def live(self) -> list[int]:
        return sorted(self.stored - self.deleted)

    @property
    def highest(self) -> int:
        return max(self.stored | self.deleted, default=0)


@dataclass(frozen=True)
class Published:
    version: int
    created: bool
    only_ever: bool  # the name has had no other version


class Store:
    def __init__(self, files: Files) -> None:
        self._files = files

    def listing(self, name: str) -> Listing:
        return Listing.of(self._files.keys(_folder(name)))

    def catalog(self) -> dict[str, dict[int, Details]]:
        """Each name's live versions, both in order."""
        details, keys = self._files.details(None), defaultdict(list)
        for match in filter(None, map(_KEY.fullmatch, details)):
            keys[_name(match["folder"]), match["folder"]].append(match[0])
        return {
            name: {version: details[_key(name, version)] for version in Listing.of(found).live}
            for (name, folder), found in sorted(keys.items())
            if folder == _folder(name)
        }

    def size(self, name: str, version: int) -> int | None:
        return self._files.size(_key(name, version))

    def read(self, name: str, version: int) -> bytes | None:
        return self._files.read(_key(name, version))

    def publish(self, name: str, data: bytes) -> Published:
        """Make `data` the latest version of `name`, unless it already is."""
        listing = self.listing(name)
        if listing.live and self._files.holds(_key(name, listing.live[-1]), data):
            return Published(listing.live[-1], False, listing.highest == 1)
        notice = f"{_folder(name)}/{uuid.uuid4().hex}{_NOTICE}"
        posted = time.time()  # unlike the monotonic clock, this counts a machine's sleep
        self._files.create(notice, b"")
        # After a failure the notice stays, since the write may yet arrive.
        published = self._add_version(name, data, posted + NOTICE_SECONDS / 2)
        with suppress(StoreError):
            self._files.remove(notice)
        return published

    def _add_version(self, name: str, data: bytes, noticed_until: float) -> Published:
        listing = self.listing(name)
        version = listing.highest
        while True:
            version = max(version, listing.highest) + 1
            key = _key(name, version)
            created = self._files.create(key, data)
            # After a retry inside the S3 client, the file that is in the way may be our own.
            ours = created or self._files.holds(key, data)
            listing = self.listing(name)
            if ours and time.time() > noticed_until and version < max(listing.deleted, default=0):
                # The number may have been taken and deleted, and its tombstone swept.
                self._files.remove(key)
            elif version in listing.deleted:
                # The number was taken and deleted after we chose it.
                self._files.remove(key)
            elif ours:
                return Published(version, created, listing.highest == 1)
            elif version > listing.highest:
                raise StoreError(
                    f"the store says that {key} exists, but does not list it; "
                    "it must have consistent listings"
                )

    def delete(self, name: str, version: int | None) -> bool:
        """Delete one version, or all. Returns whether any was live."""
        listing = self.listing(name)
        doomed = [live for live in listing.live if version in (None, live)]
        # Oldest first, so that an old version never serves in between.
        for each in doomed:
            self._files.create(_key(name, each, "deleted"), b"")
        for each in listing.stored & listing.deleted.union(doomed):
            self._files.remove(_key(name, each))
        if doomed:
            with suppress(StoreError):  # the delete is done, and the next one sweeps again
                self._sweep(name, listing.deleted.union(doomed), doomed)
        return bool(doomed)

    def _sweep(self, name: str, deleted: frozenset[int], doomed: list[int]) -> None:
        *lower, highest = sorted(deleted)
        # A tombstone must outlast its file, and `holds` makes the files' removal durable.
        if not lower or not self._files.holds(_key(name, highest, "deleted"), b""):
            return
        details = self._files.details(_folder(name))
        written_at = {key: each.written_at for key, each in details.items()}
        now = max(written_at.values(), default=0)
        notices = [key for key in written_at if key.endswith(_NOTICE)]
        if all(now - written_at[key] > NOTICE_SECONDS for key in notices):
            bare = [_key(name, v, "deleted") for v in lower if _key(name, v) not in written_at]
            for key in (notices + bare)[: len(doomed) + EXTRA_SWEEPS]:
                self._files.remove(key)


def _key(name: str, version: int, kind: str = "safetensors") -> str:
    return f"{_folder(name)}/{version}.{kind}"


def _folder(name: str) -> str:
    capitals = sum(1 << index for index, letter in enumerate(name) if letter.isupper())
    return f"{name.lower()}={capitals:x}" if capitals else name


def _name(folder: str) -> str:
    lower, _, mask = folder.partition("=")
    capitals = int(mask or "0", 16)
    return "".join(c.upper() if capitals >> index & 1 else c for index, c in enumerate(lower))
