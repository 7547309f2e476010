"""A file's graph, whose constants are read as weights, biases and quantization parameters."""

from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from sparse8.errors import FormatError, shown
from sparse8.formats.limits import Limits
from sparse8.formats.onnx.external_data import with_data
from sparse8.formats.onnx.reader.qattention import split_qattention
from sparse8.formats.weights import Weights
from sparse8.graph import Graph, passes
from sparse8.graph.constants import Constants
from sparse8.graph.proto_traversal import names_in
from sparse8.spec import values
from sparse8.spec.parameters import QParams
from sparse8.spec.values import Array

#: How many bytes may be read or computed for each that the layers may hold.
_WORK_PER_BYTE = 32


class _MeteredConstants(Constants):
    """They may be in external data, and reading them counts against the limits."""

    def __init__(self, limits: Limits, folder: Path | None) -> None:
        super().__init__()
        self._limits, self._folder, self._work = limits, folder, 0

    def __getitem__(self, name: str) -> Array:
        array = super().__getitem__(name)
        # Many nodes may share one constant, so the file's size doesn't bound this.
        self._work += array.nbytes
        self._limits.check(
            "max_inflated_bytes", self._work // _WORK_PER_BYTE, "the size of the graph's constants"
        )
        return array

    def decode(self, name: str, tensor: TensorProto) -> Array:
        return super().decode(name, with_data(tensor, self._folder))


class FileGraph(Graph):
    """Nothing has checked its nodes, and only the parts that are picked need be valid."""

    def __init__(self, model: ModelProto, limits: Limits, folder: Path | None) -> None:
        super().__init__(model, _MeteredConstants(limits, folder))
        split_qattention(self, lambda: names_in(model))
        passes.fold_constants_lazily(self)
        passes.propagate_dtypes(self)

    def scales(self, name: str) -> Array:
        return values.scales(self.constants[name], shown(name), FormatError)

    def weights(self, name: str, scale: str, zero_point: str, axis: int) -> Weights:
        matrix = self.constants[name]
        if matrix.ndim != 2:
            raise FormatError(f"the weight has shape {list(matrix.shape)}; it must be a matrix")
        zero_points = self.constants[zero_point] if zero_point else np.zeros((), matrix.dtype)
        return Weights(matrix, self.scales(scale), zero_points, axis, finds_block=True)

    def real(self, name: str, scale: str = "", zero_point: str = "") -> Array:
        """A vector's real values."""
        array = self.constants[name].ravel()
        values.finite_floats(array, shown(name), FormatError)
        if not scale:
            return array.astype(np.float64)
        scales = self.scales(scale).ravel()
        zero_points = self.constants[zero_point].ravel() if zero_point else np.zeros(1)
        if len({array.size, scales.size, zero_points.size} - {1}) > 1:
            raise FormatError(f"{shown(name)} must have 1 or {array.size} scales and zero points")
        return np.asarray((array.astype(np.float64) - zero_points) * scales)

    def qparams(self, tensor: str, scale: str, zero_point: str) -> QParams:
        """Of an 8-bit tensor. An absent scale is 1, and an absent zero point is 0."""
        scales = self.scales(scale) if scale else np.ones(1)
        zero_points = self.constants[zero_point] if zero_point else np.zeros(1, np.uint8)
        found = zero_points.dtype.name if zero_point else self.dtype(tensor)
        if found not in ("int8", "uint8"):
            found = f"16-bit ({found})" if found.endswith("int16") else found
            raise FormatError(
                f"the type of the activation {shown(tensor)} is {found}; it must be int8 or uint8"
            )
        if scales.size != 1 or zero_points.size != 1:
            count = max(scales.size, zero_points.size)
            raise FormatError(f"the activation {shown(tensor)} has {count} scales; it must have 1")
        return scales.item(), zero_points.item() + (128 if found == "int8" else 0)
