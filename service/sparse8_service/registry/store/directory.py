"""A store's files in a directory, which needs hard links and fsync."""

import logging
import os
import platform
import re
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sparse8.errors import option, shown
from sparse8_service.errors import RequestError, StoreError
from sparse8_service.process.logs import log
from sparse8_service.registry.store.versions import Details

# Another replica may be writing a younger draft, unless that is one which its writer locks.
ABANDONED_AFTER_SECONDS = 3600
_LOCKED = ".locked"
WINDOWS = platform.system() == "Windows"
# Windows takes these for devices, and drops a final dot, which would make "a." the model "a".
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\..*)?|.*\.")


class Directory:
    def __init__(self, root: Path) -> None:
        self._models = root.absolute() / "models"
        self._drafts = root.absolute() / "drafts"
        try:
            _make_durably(self._models)
            self._sweep_drafts()
        except OSError as error:
            if not root.is_dir():
                raise StoreError(
                    f"{option('store')} is {shown(str(root))}, which cannot be made a directory: "
                    f"{error.strerror}"
                ) from error
            log(logging.WARNING, "store is not writable", store=root, error=error.strerror)

    def keys(self, folder: str | None) -> list[str]:
        with _failing("read"):
            folders = [folder] if folder else os.listdir(self._models)  # noqa: PTH208
            return [f"{each}/{file}" for each in folders for file in self._files_in(each)]

    def details(self, folder: str | None) -> dict[str, Details]:
        found = {}
        for key in self.keys(folder):
            with _failing("read"), self._maybe_absent():
                status = (self._models / key).stat()
                found[key] = Details(status.st_size, status.st_mtime)
        return found

    def size(self, key: str) -> int | None:
        with _failing("read"), self._maybe_absent():
            return (self._models / key).stat().st_size
        return None

    def read(self, key: str) -> bytes | None:
        with _failing("read"), self._maybe_absent():
            return (self._models / key).read_bytes()
        return None

    def holds(self, key: str, data: bytes) -> bool:
        path = self._models / key
        with _failing("read"), self._maybe_absent():
            if path.stat().st_size == len(data) and path.read_bytes() == data:
                # Its writer may have died between the link and the syncs.
                self._sync_folders(path)
                return True
        return False

    def create(self, key: str, data: bytes) -> bool:
        path, draft = self._models / key, self._drafts / f"{uuid.uuid4().hex}{_LOCKED}"
        if _is_reserved(folder := key.partition("/")[0]):
            raise RequestError(f"Windows allows no folder named {shown(folder)}; use another name")
        with _failing("written"):
            self._drafts.mkdir(exist_ok=True)
            self._sweep_drafts()
            try:
                with draft.open("xb") as file:
                    _try_lock(file)
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                    path.parent.mkdir(exist_ok=True)
                    created = _link(draft, path)
            finally:
                _unlink(draft)
            self._sync_folders(path)
            return created

    def remove(self, key: str) -> None:
        with _failing("written"):
            _unlink(self._models / key)

    def _files_in(self, folder: str) -> list[str]:
        if _is_reserved(folder):
            return []
        with self._maybe_absent():
            return os.listdir(self._models / folder)  # noqa: PTH208
        return []

    @contextmanager
    def _maybe_absent(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            self._models.stat()  # a volume that has gone is not an empty store

    def _sync_folders(self, path: Path) -> None:
        _sync(path.parent)
        _sync(self._models)

    def _sweep_drafts(self) -> None:
        """Remove what killed writers have left."""
        for draft in self._drafts.glob("[0-9a-f]" * 32 + "*"):
            with suppress(FileNotFoundError, PermissionError):
                if _is_abandoned(draft):
                    draft.unlink()


def _is_abandoned(draft: Path) -> bool:
    status = draft.stat()
    if time.time() - status.st_mtime > ABANDONED_AFTER_SECONDS:
        return True
    # A writer locks its draft before the first byte, and the lock ends with its process.
    if draft.suffix != _LOCKED or not status.st_size:
        return False
    with draft.open("r+b") as file:
        return _try_lock(file)


def _try_lock(file: BinaryIO) -> bool:
    """False if another holds the lock, or if the file system has none."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


@contextmanager
def _failing(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"the store cannot be {action}: {error.strerror}") from error


def _is_reserved(folder: str) -> bool:
    return WINDOWS and bool(_RESERVED_ON_WINDOWS.fullmatch(folder))


def _unlink(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        # Windows keeps a file that a reader has open. A later delete or start removes it.
        if not WINDOWS:
            raise


def _link(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except FileExistsError:
        return False
    return True


def _make_durably(folder: Path) -> None:
    if not folder.is_dir():
        _make_durably(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    if WINDOWS:  # os.open refuses a folder there
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
