"""`sparse8 compress`, for an ONNX file or a Hugging Face model."""

import random
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sparse8 import formats
from sparse8.compression.whole import FEWEST_SAMPLES, Job, Request, read_model
from sparse8.errors import ParameterError, TensorError, shown
from sparse8_cli import curves, whole_report
from sparse8_cli.data import read_inputs, read_texts
from sparse8_cli.options.data import DataOptions
from sparse8_cli.report import stages
from sparse8_cli.terminal import print_json

#: More texts than these are never needed, and their tokens would fill memory.
_MOST_TEXTS = 100_000


@dataclass(frozen=True)
class Source:
    model: Path
    is_onnx: bool
    text: Path | None
    calibration: Path | None
    csv: DataOptions


def compress(
    source: Source, request: Request, output: Path, image: Path | None, as_json: bool
) -> None:
    with stages() as show:
        if source.is_onnx:
            model, arrays = read_model(source.model), None
        else:
            model, arrays = _hugging_face(source, request)
        job = Job(model, request, show)
        if source.calibration:
            arrays = read_inputs(source.calibration, job.inputs, source.csv)[0]
        if arrays:
            job.take({spec.name: arrays[spec.name] for spec in job.inputs})
        result = job.run()
        formats.write_file(result.definition, output)
        report = whole_report.describe(job, result, output)
        if request.sweeps:
            report["sweep"] = curves.whole_sweep(job)
    if image:
        curves.save_whole(report, image)
    if as_json:
        return print_json(report)
    whole_report.print_report(report)
    if request.sweeps and not image:
        curves.print_whole_bars(report)


def _hugging_face(source: Source, request: Request) -> tuple[Any, Any]:
    name = source.model.as_posix()
    if source.model.is_file():
        raise ParameterError(
            f"--text needs a Hugging Face model's folder or hub id, and {shown(name)} is a file"
        )
    if not source.model.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ParameterError(f"{shown(name)} is neither a folder nor a hub id")
    if not (source.text or source.calibration) and request.sparsity != 0:
        raise ParameterError(
            f"to compress {shown(name)} as a Hugging Face model, give sample texts with --text; "
            "to compress single layers of a folder, name them with --layer"
        )
    if source.text:
        read_texts(source.text, pairs=None)  # a bad file need not wait for PyTorch to start
    if not (find_spec("torch") and find_spec("transformers")):
        raise ParameterError(
            "a Hugging Face model needs the torch extra: pip install 'sparse8[torch]'"
        )

    from sparse8.torch.huggingface import TextModel

    model, arrays = TextModel(name), None
    if source.text:
        texts = list(dict.fromkeys(read_texts(source.text, pairs=None)))
        if len(texts) < FEWEST_SAMPLES:
            raise TensorError(
                f"{shown(str(source.text))} has {len(texts)} distinct texts; at least "
                f"{FEWEST_SAMPLES} are needed, one a line, and a thousand or more are better"
            )
        arrays = model.tokens(random.Random(0).sample(texts, min(len(texts), _MOST_TEXTS)))
    return model.export(), arrays
