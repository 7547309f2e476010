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
from sparse8_cli.connection import connect
from sparse8_cli.terminal import warn
from sparse8_cli.wording import explain
from sparse8_client import Client, ClientError
from sparse8_client.tensors import DTYPES

Inputs = Array | Mapping[str, Array]


class Port(NamedTuple):
    """One of a served network's inputs."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Answer:
    outputs: Mapping[str, Array]
    version: str | None = None
    #: An 8-bit output's scale and zero point.
    pair: tuple[float, int] | None = None


class LocalFile:
    def __init__(self, path: Path, layers: Sequence[str] | None) -> None:
        self._model: Any = sparse8.load(path, layers)
        self.features: int | None = getattr(self._model, "in_features", None)
        self.inputs: Sequence[Port] = getattr(self._model, "inputs", ())

    def run(self, x: Inputs, parameters: Mapping[str, Any]) -> Answer:
        if isinstance(x, Mapping):
            return Answer(self._model(x, **parameters))
        plan = self._model.plan(x.dtype, **parameters)
        return Answer({"output": self._model.execute(x, plan)}, pair=plan.output_qparams)


class Served:
    def __init__(self, client: Client, name: str, version: int | None) -> None:
        self._client, self._name, self._version = client, name, version
        metadata = client.metadata(name, version=version)
        is_chain = _is_chain(metadata)
        self.features: int | None = metadata["inputs"][0]["shape"][-1] if is_chain else None
        self.inputs: Sequence[Port] = [] if is_chain else list(map(_port, metadata["inputs"]))

    def run(self, x: Inputs, parameters: Mapping[str, Any]) -> Answer:
        got = self._client.infer_with_details(self._name, x, version=self._version, **parameters)
        pair = None if got.scale is None or got.zero_point is None else (got.scale, got.zero_point)
        return Answer(got.outputs, got.version, pair)


def _is_chain(metadata: Mapping[str, Any]) -> bool:
    return bool(metadata.get("kind", "chain") == "chain")


def _port(described: Mapping[str, Any]) -> Port:
    shape = tuple(None if size < 0 else size for size in described["shape"])
    return Port(described["name"], DTYPES[described["datatype"]], shape)


@contextmanager
def find(
    model: str,
    layers: Sequence[str] | None,
    version: int | None,
    url: str | None,
    api_key: str | None,
) -> Iterator[LocalFile | Served]:
    """`a.onnx` is a valid name on a server too, so a server that the user names is asked first."""
    path = Path(model)
    is_path = path.name != model or layers is not None
    is_file = _has_model_extension(path) and path.is_file()
    if is_path and version is not None:
        raise ParameterError("--version is for a served model, but a path or --layer means a file")
    if is_path or (is_file and url is None and version is None):
        yield LocalFile(path, layers)
        return
    with connect(url, api_key) as client:
        target: LocalFile | Served
        try:
            target = Served(client, model, version)
        except ClientError as error:
            if not is_file and _has_model_extension(path):
                raise FormatError(
                    f"there is no file {shown(model)}, and {explain(error)}"
                ) from None
            if not is_file or version is not None:
                raise
            target = LocalFile(path, None)
        if is_file and isinstance(target, Served):
            warn(f"running the server's {shown(model)}; for the file, write ./{model}")
        yield target


def _has_model_extension(path: Path) -> bool:
    try:
        formats.format_of(path)
    except FormatError:
        return False
    return True
