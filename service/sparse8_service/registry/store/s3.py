"""A store's files in an S3 bucket. The endpoint and credentials come from `AWS_*` variables."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from sparse8.errors import shown
from sparse8_service.errors import StoreError

# Every write starts with a listing, so a dead store is noticed within the shorter time.
LISTING_SECONDS = 5
TRANSFER_SECONDS = 300


class Bucket:
    def __init__(self, url: str) -> None:
        models = f"{url.rstrip('/')}/models"
        try:
            self._listings = _connect(models, LISTING_SECONDS)
            self._transfers = _connect(models, TRANSFER_SECONDS)
        except (BaseError, ValueError) as error:
            raise StoreError(f"--store is {shown(url)}: {_first_line(error)}") from error

    def keys(self, folder: str | None) -> list[str]:
        with _failing("read"):
            return [found["path"] for found in self._listings.list(folder).collect()]

    def read(self, key: str) -> bytes | None:
        with _failing("read"), suppress(FileNotFoundError):
            # Unlike one large copy, a join of bytes lets other threads run.
            return b"".join(map(bytes, self._transfers.get(key).stream()))
        return None

    def holds(self, key: str, data: bytes) -> bool:
        with _failing("read"), suppress(FileNotFoundError):
            return self._listings.head(key)["size"] == len(data) and self.read(key) == data
        return False

    def create(self, key: str, data: bytes) -> bool:
        with _failing("written"), suppress(AlreadyExistsError):
            self._transfers.put(key, data, mode="create", use_multipart=False)
            return True
        return False

    def remove(self, key: str) -> None:
        with _failing("written"), suppress(FileNotFoundError):
            self._transfers.delete(key)


def _connect(url: str, seconds: float) -> S3Store:
    return S3Store.from_url(
        url,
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
        raise StoreError(f"the store cannot be {action}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
