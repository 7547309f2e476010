"""Replacing a file all at once."""

import os
import secrets
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """After a crash or a full disk, `path` holds its old content or `data`, never a part."""
    target = Path(os.path.realpath(path))  # keeps a symbolic link in place
    draft = target.with_name(f".sparse8-{secrets.token_hex(8)}.tmp")
    try:
        file = draft.open("xb")
        try:
            with file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        # The user has never heard of the draft.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
