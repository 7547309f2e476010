"""From a request's bytes to its input array."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import numpy as np
from pydantic import TypeAdapter, ValidationError

from sparse8 import values
from sparse8.errors import FormatError, ParameterError, TensorError, shown
from sparse8.formats import json
from sparse8.values import Array
from sparse8_service.errors import RequestError
from sparse8_service.protocol.messages import CallParameters, InferenceRequest, explain

DTYPES: dict[str, np.dtype[Any]] = {
    "UINT8": np.dtype("u1"),
    "INT8": np.dtype("i1"),
    "INT32": np.dtype("<i4"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
}
_CALL_PARAMETERS = frozenset(CallParameters.__annotations__)
_ERRORS_UNDER: dict[object, values.Raises] = {
    ("parameters",): ParameterError,
    ("inputs",): TensorError,
}
_validate = TypeAdapter(InferenceRequest).validator.validate_python


@dataclass(slots=True)
class Request:
    x: Array
    parameters: dict[str, Any]
    id: str | None
    binary_output: bool


def decode(body: bytes, json_length: int, max_json_depth: int) -> Request:
    """`body` is `json_length` bytes of JSON, then the binary tensor if there is one."""
    try:
        request: InferenceRequest = _validate(json.parse(body[:json_length], max_json_depth))
    except FormatError as error:
        raise RequestError(str(error)) from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise _ERRORS_UNDER.get(problem["loc"][:1], RequestError)(explain(problem)) from None

    tensor = request["inputs"][0]
    dtype = DTYPES[tensor["datatype"]]
    shape = [values.integer(n, "inputs[0].shape", 0, 2**31, TensorError) for n in tensor["shape"]]
    size = (tensor.get("parameters") or {}).get("binary_data_size")
    if size is None and json_length == len(body):
        flat = _from_json(tensor.get("data"), dtype, shape)
    elif tensor.get("data") is None:
        flat = _from_binary(body, json_length, size, dtype, shape)
    else:
        raise TensorError("inputs[0] has both data and a binary tensor; it must have one of them")
    if not flat.size and math.prod(filter(None, shape)) > 2**31:
        raise TensorError(f"inputs[0].shape is {shape}; its sizes above 0 may multiply to 2**31")

    parameters = cast(dict[str, Any], request.get("parameters") or {})
    binary_output = parameters.get("binary_data_output", False)
    for output in request.get("outputs") or ():
        binary_output = (output.get("parameters") or {}).get("binary_data", binary_output)
    call = {name: value for name, value in parameters.items() if name in _CALL_PARAMETERS}
    return Request(flat.reshape(shape), call, request.get("id"), binary_output)


def _from_binary(
    body: bytes, offset: int, size: object, dtype: np.dtype[Any], shape: list[int]
) -> Array:
    needed = math.prod(shape) * dtype.itemsize
    if size != needed or size is True:
        raise TensorError(
            f"inputs[0].parameters.binary_data_size is {shown(size)}; "
            f"it must be {needed} for {dtype.name} of shape {shape}"
        )
    if len(body) - offset != needed:
        raise TensorError(
            f"binary_data_size is {needed}, but {len(body) - offset} bytes follow the JSON, "
            "whose length Inference-Header-Content-Length must give"
        )
    flat = np.frombuffer(body, dtype, offset=offset)
    return flat if dtype.itemsize == 1 or flat.flags.aligned else flat.copy()


def _from_json(data: Any, dtype: np.dtype[Any], shape: list[int]) -> Array:
    field = "inputs[0].data"
    if not isinstance(data, list):
        raise TensorError(f"{field} is {shown(data)}; it must be a list of numbers")
    if data and isinstance(data[0], list):
        data = _flattened(data, shape)
    if len(data) != math.prod(shape):
        raise TensorError(
            f"{field} has {len(data)} values; it must have {math.prod(shape)} for shape {shape}"
        )
    kinds = set(map(type, data))
    if not kinds <= {int, float}:
        at = next(index for index, value in enumerate(data) if type(value) not in (int, float))
        raise TensorError(f"{field}[{at}] is {shown(data[at])}; it must be a number")
    if dtype == np.uint8:
        with suppress(TypeError, ValueError):  # the slow way below names the culprit
            return np.frombuffer(bytearray(data), dtype)
    exact = values.numbers(data, field, TensorError)
    if dtype.kind != "f":
        return values.integers(exact, field, dtype, TensorError)
    with np.errstate(over="ignore"):
        flat = exact.astype(dtype, copy=False)
    values.require(np.isfinite(flat), exact, field, f"a finite {dtype.name}", TensorError)
    return flat


def _flattened(data: list[Any], shape: list[int]) -> list[Any]:
    level = [data]
    for axis, size in enumerate(shape):
        for item in level:
            if not isinstance(item, list) or len(item) != size:
                raise TensorError(
                    f"inputs[0].data holds {shown(item)} at depth {axis}; "
                    f"for shape {shape} it must be a list of {size}"
                )
        level = list(chain.from_iterable(level))
    return level
