"""Tensors whose bytes are in another file. They are read only from the model's own folder."""

from pathlib import Path

from onnx import ModelProto, TensorProto

from sparse8.errors import shown
from sparse8.graph.constants import UnreadableError
from sparse8.graph.proto_traversal import every_tensor

_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


def load_external_data(model: ModelProto, folder: Path | None) -> None:
    for tensor in every_tensor(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(with_data(tensor, folder))


def with_data(tensor: TensorProto, folder: Path | None) -> TensorProto:
    """The tensor, or a copy that holds its external data."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return tensor
    if folder is None:
        raise UnreadableError(
            f"tensor {shown(tensor.name)} is in external data, which is read only beside a local "
            "file; save the model as one file, for example with `sparse8 convert`"
        )
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    try:
        offset, length = int(entries.get("offset") or 0), entries.get("length")
        data = _read(folder, location, offset, int(length) if length else None)
    except (OSError, ValueError, TypeError, RuntimeError) as cause:
        raise UnreadableError(
            f"tensor {shown(tensor.name)} is in the external data {shown(location)}, which can't "
            f"be read: {getattr(cause, 'strerror', None) or cause}"
        ) from None
    whole = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
    whole.name = str(tensor.name)
    return whole


def _homes(folder: Path) -> list[Path]:
    """In Hugging Face's cache, a snapshot's files are links to the blobs of its repository.

    Those may be links in turn, to the blobs that all repositories of the cache share.
    """
    homes = [folder]
    for repository in (up.parent for up in folder.parents if up.name == "snapshots"):
        homes.append(repository / "blobs")
        if (repository.parent / "blobs" / _SHARED_BLOBS_MARKER).is_file():
            homes.append(repository.parent / "blobs")
    return homes


def _read(folder: Path, location: str, offset: int, length: int | None) -> bytes:
    path = (folder / location).resolve()
    if not any(map(path.is_relative_to, _homes(folder.resolve()))):
        raise ValueError("it is outside the model's folder, or a link that leads out of it")
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a regular file")
    length = size - offset if length is None else length
    if min(offset, length) < 0 or offset + length > size:
        raise ValueError(f"it has {size} bytes, and the tensor claims {length} from {offset} on")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
