"""Opens each side of `sparse8 compare`: a float source, a compressed file or a served model."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import sparse8
from sparse8.compression import Interface, Progress, interface_of
from sparse8.errors import FormatError, NotQuantizedError, shown
from sparse8_cli.compression import sources
from sparse8_cli.options.server import connect
from sparse8_cli.options.sources import CheckpointOptions, HubOptions

_ONLY_FLOAT = ".npy", ".npz", ".bin", ".tar"


@dataclass(frozen=True)
class Opener:
    hub: HubOptions
    checkpoint: CheckpointOptions
    url: str | None
    api_key: str | None
    progress: Progress

    def open_both(self, first: str, second: str) -> tuple[Interface, Interface]:
        """A Hugging Face model is read as the other side was made, unless the flags say."""
        if sources.is_hugging_face(Path(first)):
            other = self._open(second)
            return self._like(other, first)._open(first), other
        reference = self._open(first)
        return reference, self._like(reference, second)._open(second)

    def _like(self, model: Interface, source: str) -> "Opener":
        if not (text := model.metadata.text) or not model.metadata.card:
            return self
        prompts = self.hub.prompt or [f"{name}={prompt}" for name, prompt in text.prompts.items()]
        options = model.metadata.card.get("options")
        was_cut = isinstance(options, dict) and "max_tokens" in options
        max_tokens = self.hub.max_tokens or (text.max_tokens if was_cut else None)
        card = model.metadata.card
        revision = self.hub.revision or (
            card.get("revision") if card.get("source") == source else None
        )
        return replace(self, hub=HubOptions(revision and str(revision), max_tokens, prompts))

    def _open(self, name: str) -> Interface:
        path = Path(name)
        if path.is_file():
            return self._file(path)
        if not self.checkpoint.layer and sources.is_hugging_face(path):
            return sources.HubModel(path, self.hub, self.progress).export().interface
        if path.is_dir():
            return sources.open_checkpoint(path, self.checkpoint).interface
        if path.name != name:
            raise FormatError(f"there is no file or folder {shown(name)}")
        return self._served(name)

    def _file(self, path: Path) -> Interface:
        extension = path.suffix.lower()
        try:
            if extension not in _ONLY_FLOAT:
                return interface_of(sparse8.load(path))
        except NotQuantizedError:
            pass
        if extension == ".onnx":
            return sources.open_onnx(path).interface
        return sources.open_checkpoint(path, self.checkpoint).interface

    def _served(self, given: str) -> Interface:
        """It runs here, from its stored file, so that the comparison puts no load on the server."""
        name, _, version = given.partition(":")
        with connect(self.url, self.api_key) as client, TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            path.write_bytes(client.download(name, version=version or None))
            return interface_of(sparse8.load(path))
