"""A model's named inputs and outputs, and the protocol's names for their types."""

from typing import Any

import numpy as np

from sparse8_service.core.results import TensorMetadata
from sparse8_service.registry.residency import Resident

#: The names of a chain's one input and one output.
INPUT, OUTPUT = "input", "output"
DTYPES: dict[str, np.dtype[Any]] = {
    "UINT8": np.dtype("u1"),
    "INT8": np.dtype("i1"),
    "INT32": np.dtype("<i4"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
}
DATATYPE_OF = {dtype: datatype for datatype, dtype in DTYPES.items()}


def signature_of(resident: Resident) -> tuple[list[TensorMetadata], list[TensorMetadata]]:
    """The inputs and the outputs, in the datatypes that need no parameters."""
    first, last = resident.layers[0], resident.layers[-1]
    x = "UINT8" if first.input_scale else "FP32"
    y = "UINT8" if first.input_scale and last.output_scale else "FP32"
    return (
        [TensorMetadata(name=INPUT, datatype=x, shape=[-1, first.in_features])],
        [TensorMetadata(name=OUTPUT, datatype=y, shape=[-1, last.out_features])],
    )
