"""The files of a model's folder, or of one commit on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file

from sparse8.advice import option
from sparse8.errors import FormatError, ParameterError, Sparse8Error, shown


class UnknownFileError(FormatError):
    """Neither the hub nor its cache says whether a file exists."""


class Repository:
    def __init__(self, source: str, revision: str | None) -> None:
        self.source = source
        #: The commit that every file is read from. A folder has none.
        self.commit: str | None = None
        if not Path(source).is_dir():
            with self.reading():
                self._snapshot = Path(
                    hf_hub_download(source, "config.json", revision=revision)
                ).parent
            self.commit = self._snapshot.name
        elif revision is not None:
            raise ParameterError(
                f"{option('revision')} picks a commit on the hub, and {shown(source)} is a folder"
            )

    def load(self, loader: Any, **options: Any) -> Any:
        """With one of transformers' Auto classes."""
        with self.reading():
            return loader.from_pretrained(
                self.source, revision=self.commit or "main", trust_remote_code=False, **options
            )

    def file(self, name: str) -> Path | None:
        """None only if the file is known not to exist."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise FormatError(f"{shown(self.source)} names {shown(name)}, which is outside of it")
        if self.commit is None:
            path = Path(self.source, name)
            return path if path.is_symlink() or path.exists() else None
        cached = try_to_load_from_cache(self.source, name, revision=self.commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.commit))
        except EntryNotFoundError as error:
            # A mirror's plain 404 arrives as the cause of "not in the cache".
            responses = (getattr(each, "response", None) for each in (error, error.__cause__))
            if all(it is None or it.status_code != HTTPStatus.NOT_FOUND for it in responses):
                raise UnknownFileError(
                    f"the hub cannot be reached, and its cache does not say whether "
                    f"{shown(self.source)} has {name}, which changes the model's answers. "
                    "Run once with the hub in reach, or give a folder with the whole model"
                ) from None
        self._remember_missing(name)
        return None

    def _remember_missing(self, name: str) -> None:
        """As huggingface_hub does for the hub itself, but not for mirrors. Offline runs need it."""
        marker = self._snapshot.parents[1] / ".no_exist" / self._snapshot.name / name
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def json(self, name: str) -> Any:
        path = self.file(name)
        return path and json.loads(path.read_bytes())

    def weights(self, folder: str) -> dict[str, torch.Tensor]:
        if path := self.file(f"{folder}/model.safetensors"):
            return load_file(path)
        if path := self.file(f"{folder}/pytorch_model.bin"):
            return torch.load(path, "cpu", weights_only=True)
        raise FormatError(f"{shown(self.source)} has no weights in {shown(folder)}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            yield
        except Sparse8Error:
            raise
        except Exception as error:  # the hub, the parsers and the loaders each have their own
            cause = " ".join(str(error).split())[:300]
            if "trust_remote_code" in str(error):
                cause = "it needs code of its own, which sparse8 never runs"
            raise FormatError(
                f"{shown(self.source)} cannot be opened as a Hugging Face model: {cause}"
            ) from None
