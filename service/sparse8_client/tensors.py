"""Arrays in the Open Inference Protocol's binary form: a JSON header, then the raw tensor."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparse8_client.errors import ClientError

HEADER_LENGTH = "Inference-Header-Content-Length"
INPUT_DATATYPES = {
    "uint8": "UINT8",
    "int8": "INT8",
    "float16": "FP16",
    "float32": "FP32",
    "float64": "FP64",
}
OUTPUT_DTYPES = {"UINT8": "u1", "INT8": "i1", "INT32": "<i4", "FP32": "<f4"}


@dataclass(frozen=True, eq=False)
class Inference:
    """An output, the version that computed it and, if it is 8-bit, its scale and zero point."""

    output: NDArray[Any]
    version: str
    scale: float | None
    zero_point: int | None


def as_array(value: Any) -> NDArray[Any]:
    """An array, a list or a PyTorch tensor, as a little-endian array."""
    array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def encode_request(x: Any, parameters: Mapping[str, Any]) -> tuple[bytes, bytes]:
    """The header and the tensor of an inference request."""
    try:
        array = as_array(x)
        given = {k: as_array(v).item() for k, v in parameters.items() if v is not None}
    except (TypeError, ValueError) as cause:
        raise ClientError(
            f"the input must be an array, and each parameter a single value ({cause})"
        ) from None
    if array.dtype.name not in INPUT_DATATYPES:
        allowed = ", ".join(INPUT_DATATYPES)
        raise ClientError(f"the input is of type {array.dtype}; it must be one of {allowed}")
    tensor = {
        "name": "input",
        "datatype": INPUT_DATATYPES[array.dtype.name],
        "shape": array.shape,
        "parameters": {"binary_data_size": array.nbytes},
    }
    header = {"inputs": [tensor], "parameters": given | {"binary_data_output": True}}
    return json.dumps(header, default=str).encode(), array.tobytes()


def decode_response(headers: Mapping[str, str], body: bytearray) -> Inference:
    length = int(headers[HEADER_LENGTH])
    header = json.loads(body[:length])
    (tensor,) = header["outputs"]
    # The copy aligns the values, which follow a header of any length.
    values = np.frombuffer(body, OUTPUT_DTYPES[tensor["datatype"]], offset=length).copy()
    return Inference(
        output=values.reshape(tensor["shape"]),
        version=header["model_version"],
        scale=tensor["parameters"].get("scale"),
        zero_point=tensor["parameters"].get("zero_point"),
    )
