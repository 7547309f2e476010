"""Opens a float model, whichever form it is in, and reads samples for a model."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from typer import BadParameter

from sparse8 import formats
from sparse8.compression import FloatModel, Interface, Progress, Samples, read_float_model
from sparse8.errors import ParameterError, shown
from sparse8.spec import Metadata
from sparse8_cli.data import read_array, read_inputs, read_texts
from sparse8_cli.options.data import DataOptions
from sparse8_cli.options.sources import CheckpointOptions, HubOptions

Kind = Literal["onnx", "hugging face", "checkpoint"]


@dataclass(frozen=True)
class SampleFiles:
    text: Path | None
    text_columns: list[str] | None
    calibration: Path | None
    data: DataOptions

    def __post_init__(self) -> None:
        if self.text and self.calibration:
            raise BadParameter("--text and --calibration each give the samples; give only one")
        if self.text_columns and not self.text:
            raise BadParameter("--text-column picks a column of the file that --text names")

    def texts(self, pairs: bool | None) -> Samples:
        assert self.text
        return Samples(texts=read_texts(self.text, self.text_columns, pairs))

    def arrays(self, model: Interface) -> tuple[Samples, tuple[str, ...]]:
        """And the names of the file's columns, if it has any."""
        assert self.calibration
        columns, first = model.metadata.columns or (), model.inputs[0]
        if model.is_chain and first.shape:
            x, names = read_array(self.calibration, first.shape[-1], self.data, columns)
            return Samples([{first.name: x}]), tuple(names)
        arrays, names = read_inputs(self.calibration, model.inputs, self.data, columns)
        return Samples([{spec.name: arrays[spec.name] for spec in model.inputs}]), tuple(names)


def kind_of(path: Path, has_text: bool, checkpoint: CheckpointOptions) -> Kind:
    if path.suffix.lower() == ".onnx":
        return "onnx"
    if has_text or (not checkpoint.layer and is_hugging_face(path)):
        return "hugging face"
    return "checkpoint"


def is_hugging_face(path: Path) -> bool:
    """A folder with a model's settings, or what looks like a hub id and like no local path."""
    if path.is_dir():
        settings = path / "config.json"
        return settings.is_file() and b'"model_type"' in settings.read_bytes()
    has_extension = path.suffix[1:].isalpha()
    return len(path.parts) == 2 and not has_extension and not path.parent.exists()


def name_of(path: Path) -> str:
    """For the model card: a hub id, or a name with no local path."""
    return path.resolve().name if path.exists() else path.as_posix()


def open_onnx(path: Path) -> FloatModel:
    model, labels = read_float_model(path)
    return FloatModel.of_onnx(model, Metadata(labels=labels))


def open_checkpoint(path: Path, options: CheckpointOptions) -> FloatModel:
    layers = formats.find_layers(
        formats.read_checkpoint(path),
        options.layer or [],
        options.activation or [],
        options.transposed,
        formats.read_array(options.bias) if options.bias else None,
        options.ignore or [],
        options.norm_eps,
    )
    return FloatModel.of_layers(layers)


class HubModel:
    """Opening one reads its settings, and `export` its weights."""

    def __init__(self, path: Path, options: HubOptions, progress: Progress) -> None:
        name, self._progress = path.as_posix(), progress
        if path.is_file():
            raise ParameterError(
                f"--text needs a Hugging Face model's folder or hub id, and {shown(name)} is a file"
            )
        if not path.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise ParameterError(f"{shown(name)} is neither a folder nor a hub id")
        prompts = dict(map(_prompt, options.prompt or ()))
        if not (find_spec("torch") and find_spec("transformers")):
            raise ParameterError(
                "a Hugging Face model needs the torch extra: pip install 'sparse8[torch]'"
            )
        progress("Opening the model", 0)

        from sparse8.torch.huggingface import HuggingFaceModel

        self._model = HuggingFaceModel(name, options.revision, options.max_tokens, prompts)
        self.revision, self.settings = self._model.revision, self._model.settings

    def export(self) -> FloatModel:
        self._progress("Loading the weights and exporting the graph", 0)
        graph = self._model.export()
        settings = self._model.settings
        metadata = Metadata(text=settings, labels=settings.labels or None)
        return FloatModel.of_onnx(graph, metadata, self._model.tokens)


def takes_pairs(metadata: Metadata) -> bool | None:
    """None for a classifier, which takes whichever its samples have."""
    if not metadata.text or metadata.text.task == "classify":
        return None
    return metadata.text.takes_pairs


def _prompt(given: str) -> tuple[str, str]:
    name, equals, text = given.partition("=")
    if not name or not equals:
        raise BadParameter(
            f"--prompt is {given!r:.140}; it must be NAME=TEXT, as in 'query=query: '"
        )
    return name, text
