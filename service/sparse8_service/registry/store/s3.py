"""A store's files in an S3 bucket. The endpoint and credentials come from `AWS_*` variables."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from sparse8.errors import option, shown
from sparse8_service.errors import StoreError
from sparse8_service.registry.store.versions import Details

# Every write starts with a listing, so a dead store is noticed within the shorter time.
LISTING_SECONDS = 5
TRANSFER_SECONDS = 300
#: The waits before each try of a write that conflicts with another.
CONFLICT_WAITS = 0, 0.05, 0.2, 0.5, 1.5
_MAX_CAUSE = 300


class Bucket:
    def __init__(self, url: str) -> None:
        models = f"{url.rstrip('/')}/models"
        try:
            self._listings = _connect(models, LISTING_SECONDS)
            self._transfers = _connect(models, TRANSFER_SECONDS)
        except (BaseError, ValueError) as error:
            raise StoreError(f"{option('store')} is {shown(url)}: {_cause(error)}") from error

    def keys(self, folder: str | None) -> list[str]:
        with _failing("read"):
            return [found["path"] for found in self._listings.list(folder).collect()]

    def details(self, folder: str | None) -> dict[str, Details]:
        with _failing("read"):
            listed = self._listings.list(folder).collect()
        return {
            each["path"]: Details(each["size"], each["last_modified"].timestamp())
            for each in listed
        }

    def size(self, key: str) -> int | None:
        with _failing("read"), _maybe_absent():
            return self._listings.head(key)["size"]
        return None

    def read(self, key: str) -> bytes | None:
        with _failing("read"), _maybe_absent():
            # Unlike one large copy, a join of bytes lets other threads run.
            return b"".join(map(bytes, self._transfers.get(key).stream()))
        return None

    def holds(self, key: str, data: bytes) -> bool:
        return self.size(key) == len(data) and self.read(key) == data

    def create(self, key: str, data: bytes) -> bool:
        with _failing("written"):
            for wait in CONFLICT_WAITS:
                time.sleep(wait)
                try:
                    self._transfers.put(key, data, mode="create", use_multipart=False)
                    return True
                except AlreadyExistsError as error:
                    # obstore raises this for 412, "it exists", and also for 409, "try again".
                    conflict = _cause(error)
                with _maybe_absent():
                    self._listings.head(key)
                    return False
        raise StoreError(f"the store cannot be written: {conflict}")

    def remove(self, key: str) -> None:
        with _failing("written"), _maybe_absent():
            self._transfers.delete(key)


def _connect(url: str, seconds: float) -> S3Store:
    return S3Store.from_url(
        url,
        disable_bulk_delete=True,  # some providers lack that call
        client_options={
            "allow_http": True,  # matters only for an endpoint given as http://
            "connect_timeout": timedelta(seconds=2),
            "timeout": timedelta(seconds=seconds),
        },
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=seconds)},
    )


@contextmanager
def _failing(action: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise StoreError(f"the store cannot be {action}: {_cause(error)}") from error


@contextmanager
def _maybe_absent() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if _element("Code", error) == "NoSuchBucket":  # a bucket that has gone is not an empty one
            raise


def _cause(error: Exception) -> str:
    """S3's own code and message, which obstore quotes, or else what the connection met."""
    summary, _, details = str(error).partition("\n")
    if code := _element("Code", error):
        parts = [code, _element("Message", error)]
    else:
        parts = [summary, *re.findall(r'message: "(.+)"', details)[-1:]]
    cause = ": ".join(filter(None, parts))[-_MAX_CAUSE:]
    return "".join(each if each.isprintable() else " " for each in cause)


def _element(tag: str, error: Exception) -> str | None:
    found = re.search(f"<{tag}>([^<]{{1,200}})", str(error))
    return found[1] if found else None
