"""What `sparse8 infer` runs: a file on this machine, or a model on a server."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import sparse8
from sparse8 import formats
from sparse8.errors import FormatError, ParameterError, shown
from sparse8.spec import Array
from sparse8_cli.data.arrays import InputSpec
from sparse8_cli.options.server import connect
from sparse8_cli.terminal import warn
from sparse8_cli.terminal.flag_names import explain
from sparse8_client import Client, ClientError
from sparse8_client.tensors import DTYPES

Inputs = Array | Mapping[str, Array]


class ServedInput(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Prediction:
    outputs: Mapping[str, Array]
    version: str | None = None
    #: An 8-bit output's scale and zero point.
    qparams: tuple[float, int] | None = None


class LocalModel:
    def __init__(self, path: Path, layers: Sequence[str] | None) -> None:
        self.model: Any = sparse8.load(path, layers)
        #: The width of a chain's input. None for a network, which has `inputs`.
        self.features: int | None = getattr(self.model, "in_features", None)
        self.inputs: Sequence[InputSpec] = getattr(self.model, "inputs", ())
        self.columns: Sequence[str] = self.model.metadata.columns or ()
        self.labels: Sequence[str] = self.model.metadata.labels or getattr(self.model, "labels", ())

    def run(self, x: Inputs, parameters: Mapping[str, Any]) -> Prediction:
        if isinstance(x, Mapping):
            return Prediction(self.model(x, **parameters))
        plan = self.model.plan(x.dtype, **parameters)
        return Prediction({"output": self.model.execute(x, plan)}, qparams=plan.output_qparams)


class ServedModel:
    def __init__(self, client: Client, name: str, version: int | None) -> None:
        self.client, self.name = client, name
        self.metadata = metadata = client.metadata(name, version=version)
        # A version uploaded from now on may have other columns than those read here.
        self.version: str = metadata["version"]
        is_chain = metadata["kind"] == "chain"
        self.features: int | None = metadata["inputs"][0]["shape"][-1] if is_chain else None
        self.inputs: Sequence[InputSpec] = [] if is_chain else [*map(_input, metadata["inputs"])]
        self.columns: Sequence[str] = metadata.get("columns") or ()
        self.labels: Sequence[str] = metadata.get("labels") or ()

    def run(self, x: Inputs, parameters: Mapping[str, Any]) -> Prediction:
        got = self.client.infer_with_details(self.name, x, version=self.version, **parameters)
        if got.scale is None or got.zero_point is None:
            return Prediction(got.outputs, got.version)
        return Prediction(got.outputs, got.version, (got.scale, got.zero_point))


def _input(described: Mapping[str, Any]) -> ServedInput:
    shape = tuple(None if size < 0 else size for size in described["shape"])
    return ServedInput(described["name"], DTYPES[described["datatype"]], shape)


@contextmanager
def find(
    model: str,
    layers: Sequence[str] | None,
    version: int | None,
    url: str | None,
    api_key: str | None,
) -> Iterator[LocalModel | ServedModel]:
    """`a.onnx` is a valid name on a server too, so a server that the user names is asked first."""
    path = Path(model)
    is_path = path.name != model or layers is not None
    is_file = _has_model_extension(path) and path.is_file()
    if is_path and version is not None:
        raise ParameterError("--version is for a served model, but a path or --layer means a file")
    if is_path or (is_file and url is None and version is None):
        yield LocalModel(path, layers)
        return
    with connect(url, api_key) as client:
        target: LocalModel | ServedModel
        try:
            target = ServedModel(client, model, version)
        except ClientError as error:
            if not is_file and _has_model_extension(path):
                reason = explain(error, ("url", "version"))
                raise FormatError(f"there is no file {shown(model)}, and {reason}") from None
            if not is_file or version is not None:
                raise
            target = LocalModel(path, None)
        if is_file and isinstance(target, ServedModel):
            warn(f"running the server's {shown(model)}; for the file, write ./{model}")
        yield target


def _has_model_extension(path: Path) -> bool:
    try:
        formats.format_of(path)
    except FormatError:
        return False
    return True
