"""Arrays in the Open Inference Protocol's binary form: a JSON header, then the raw tensors."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparse8_client.errors import ClientError

HEADER_LENGTH = "Inference-Header-Content-Length"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = {dtype.name: datatype for datatype, dtype in DTYPES.items()}


@dataclass(frozen=True, eq=False)
class Inference:
    """An output, the version that computed it and, if it is 8-bit, its scale and zero point.

    `outputs` holds every output by name, and `output` is the first of them.
    """

    output: NDArray[Any]
    version: str
    scale: float | None
    zero_point: int | None
    outputs: dict[str, NDArray[Any]] = field(default_factory=dict)


def as_array(value: Any) -> NDArray[Any]:
    """An array, a list or a PyTorch tensor, as a little-endian array."""
    if hasattr(value, "detach"):
        # NumPy has no bfloat16, and float32 holds it exactly.
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).detach()
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":  # that of ml_dtypes, which JAX uses
        return array.astype("<f4")
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def encode_request(
    x: Any, outputs: Sequence[str] | None, parameters: Mapping[str, Any]
) -> list[bytes]:
    """The header of an inference request, then its tensors."""
    if isinstance(x, Mapping):
        arrays = {name: _input(value, f"the input {name!r:.140}") for name, value in x.items()}
    else:
        arrays = {"input": _input(x, "the input")}
    try:
        given = {k: as_array(v).item() for k, v in parameters.items() if v is not None}
    except (TypeError, ValueError) as cause:
        raise ClientError(f"give each parameter a single value ({cause})") from None
    tensors = [
        {
            "name": name,
            "datatype": _DATATYPES[array.dtype.name],
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    header = {"inputs": tensors, "parameters": given | {"binary_data_output": True}}
    if outputs is not None:
        header["outputs"] = [{"name": name} for name in _output_names(outputs)]
    return [json.dumps(header, default=str).encode(), *(each.tobytes() for each in arrays.values())]


def _input(value: Any, subject: str) -> NDArray[Any]:
    try:
        array = as_array(value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise ClientError(f"{subject} must be an array ({cause})") from None
    if array.dtype.name not in _DATATYPES:
        allowed = ", ".join(_DATATYPES)
        raise ClientError(f"{subject} is of type {array.dtype}; it must be one of {allowed}")
    return array


def _output_names(outputs: Sequence[str]) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    # To the server, an empty list means all of them.
    if not names:
        raise ClientError.about("outputs", "is empty; it must name an output, or be None for all")
    return names


def decode_response(headers: Mapping[str, str], body: bytearray) -> Inference:
    start = int(headers[HEADER_LENGTH])
    header = json.loads(body[:start])
    outputs = {}
    for tensor in header["outputs"]:
        end = start + tensor["parameters"]["binary_data_size"]
        values = np.frombuffer(memoryview(body)[start:end], DTYPES[tensor["datatype"]])
        # The copy aligns the values, which follow a header of any length.
        outputs[tensor["name"]] = values.reshape(tensor["shape"]).copy()
        start = end
    first, *_ = header["outputs"]
    return Inference(
        output=outputs[first["name"]],
        version=header["model_version"],
        scale=first["parameters"].get("scale"),
        zero_point=first["parameters"].get("zero_point"),
        outputs=outputs,
    )


def shaped_like(x: Any, answer: Inference) -> NDArray[Any] | dict[str, NDArray[Any]]:
    """As in the library: an array gets an array back, unless there are several outputs."""
    return answer.outputs if isinstance(x, Mapping) or len(answer.outputs) > 1 else answer.output
