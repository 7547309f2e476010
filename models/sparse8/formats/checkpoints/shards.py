"""A checkpoint from a file, or from a Hugging Face folder and its shards."""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

from sparse8.errors import FormatError, blaming, shown
from sparse8.formats import json
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.checkpoints.tensor_files import read_part
from sparse8.formats.lazy_tensor import LazyTensor
from sparse8.formats.limits import DEFAULT_LIMITS

_INDEX = ".index.json"
_WEIGHTS = "model.safetensors", "pytorch_model.bin", "diffusion_pytorch_model.safetensors"
_SHARD = re.compile(r"-\d{5}-of-\d{5}")


def read_checkpoint(path: str | PathLike[str]) -> Checkpoint:
    """A file, a folder or an index. A shard brings the others, as a layer may span two."""
    files = checkpoint_files(Path(path))
    if len(files) == 1:
        whole = Checkpoint.of(*read_part(files[0]))
        checkpoint = replace(
            whole,
            is_lone_shard=_is_one_of_several(files[0]),
            is_bare_matrix=list(whole.tensors) == [files[0].stem],
        )
    else:
        tensors: dict[str, LazyTensor] = {}
        for shard in files[1:]:
            with blaming(shown(shard.name)):
                tensors |= read_part(shard)[0]
        checkpoint = Checkpoint.of(tensors)
    if not checkpoint.tensors:
        raise FormatError(
            f"{shown(files[0].name)} holds no named tensor; save a state dict, or a module "
            "that is not frozen"
        )
    return checkpoint


def checkpoint_files(path: Path) -> list[Path]:
    """The one file, or the index and then its shards."""
    if path.is_dir():
        path = _weights_in(path)
    if path.name.endswith(_INDEX):
        return [path, *_shards(path)]
    index = path.with_name(_SHARD.sub("", path.name) + _INDEX)
    if _SHARD.search(path.name) and index.is_file():
        shards = _shards(index)
        if path in shards and all(shard.is_file() for shard in shards):
            return [index, *shards]
    return [path]


def _is_one_of_several(path: Path) -> bool:
    return _SHARD.search(path.name) is not None and "-of-00001" not in path.name


def _weights_in(folder: Path) -> Path:
    if (folder / "adapter_config.json").exists():
        raise FormatError(
            f"{shown(str(folder))} holds an adapter; merge it into its model, as with "
            "merge_and_unload(), and save that"
        )
    for name in _WEIGHTS:
        for path in folder / name, folder / (name + _INDEX):
            if path.is_file():
                return path
    raise FormatError(
        f"the folder {shown(str(folder))} has none of {', '.join(_WEIGHTS)}, nor an index of one; "
        "name the file itself"
    )


def _shards(index: Path) -> list[Path]:
    match json.parse(index.read_bytes(), DEFAULT_LIMITS.max_json_depth):
        case {"weight_map": dict(places)} if places and all(
            isinstance(name, str) and name.isprintable() and Path(name).name == name
            for name in places.values()
        ):
            return [index.parent / name for name in sorted(set(places.values()))]
    raise FormatError(f"{shown(index.name)} must have a weight_map that names files beside it")
