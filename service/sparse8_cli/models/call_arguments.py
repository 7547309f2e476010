"""From `sparse8 infer`'s data file and flags to the arguments of a call."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sparse8.errors import ParameterError, TensorError, option, shown
from sparse8.spec import Array, values
from sparse8_cli.data import read_array, read_inputs
from sparse8_cli.models.targets import LocalModel, ServedModel
from sparse8_cli.options.data import DataOptions

_FOR_NETWORKS = "outputs", "dynamic"


def for_network(
    path: Path, model: LocalModel | ServedModel, options: DataOptions, given: Mapping[str, Any]
) -> tuple[dict[str, Array], dict[str, Any]]:
    for name in given:
        if name not in _FOR_NETWORKS:
            raise ParameterError(
                f"{option(name)} is for a chain of layers, and this model is a "
                "network; it takes --dynamic and --output-name"
            )
    arrays, _ = read_inputs(path, model.inputs, options, model.columns)
    return arrays, dict(given)


def for_chain(
    path: Path, model: LocalModel | ServedModel, options: DataOptions, given: Mapping[str, Any]
) -> tuple[Array, dict[str, Any]]:
    parameters = dict(given)
    if set(parameters.pop("outputs", ())) - {"output"}:
        raise ParameterError("--output-name is for a network; a chain has one output, 'output'")
    datatype = parameters.pop("input_datatype", None)
    x, _ = read_array(path, model.features, options, model.columns)
    if x.dtype.kind not in "biuf":
        raise TensorError(f"{shown(str(path))} holds {x.dtype}; it must hold numbers")
    if x.dtype.kind == "b":
        x = x.astype(np.float32)
    if datatype in ("UINT8", "INT8"):
        return values.integers(x, "input", datatype.lower(), TensorError), parameters
    if datatype is None and x.itemsize == 1:
        return x, parameters
    if datatype is None and "input_scale" in parameters and _may_be_quantized(x, path):
        raise TensorError(
            f"{shown(str(path))} holds whole numbers, which may be quantized already; say so with "
            "--input-datatype UINT8 or INT8, or give --input-datatype FP32 for real values"
        )
    return (x if x.dtype.kind == "f" else x.astype(np.float32)), parameters


def _may_be_quantized(x: Array, path: Path) -> bool:
    """Only a NumPy file can say that its numbers are floats."""
    if x.dtype.kind == "f" and path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return False
    return bool(((x == np.rint(x)) & (x >= -128) & (x <= 255)).all())
