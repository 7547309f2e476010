"""Where models are kept: numbered, immutable versions over a directory or an S3 bucket."""

from pathlib import Path

from sparse8.errors import option, shown
from sparse8_service.errors import StoreError
from sparse8_service.registry.store.directory import Directory
from sparse8_service.registry.store.s3 import Bucket
from sparse8_service.registry.store.versions import Store


def open_store(location: str) -> Store:
    if location.startswith("s3://"):
        return Store(Bucket(location))
    if "://" in location:
        raise StoreError(
            f"{option('store')} is {shown(location)}; it must be a directory or an s3:// URL"
        )
    return Store(Directory(Path(location).expanduser()))
