"""From a request's bytes to its named input arrays."""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, cast

import numpy as np
from pydantic import TypeAdapter, ValidationError

from sparse8.errors import FormatError, ParameterError, TensorError, shown
from sparse8.formats import json
from sparse8.spec import PARAMETERS, Array, values
from sparse8_service.core.signature import DTYPES
from sparse8_service.errors import RequestError
from sparse8_service.http.protocol.messages import InferenceRequest, explain

_ERRORS_UNDER: dict[object, values.Raises] = {
    ("parameters",): ParameterError,
    ("inputs",): TensorError,
}
_validate = TypeAdapter(InferenceRequest).validator.validate_python


@dataclass(slots=True)
class Envelope:
    """What a request's JSON says, apart from the data."""

    input_name: str
    dtype: np.dtype[Any]
    shape: list[int]
    binary_data_size: int | None
    parameters: dict[str, Any]
    id: str | None
    binary_output: bool


def decode(body: bytes, json_length: int, max_json_depth: int) -> tuple[Envelope, dict[str, Array]]:
    """`body` is `json_length` bytes of JSON, then the binary tensor if there is one."""
    text = body[:json_length]
    has_tail = json_length < len(body)
    parse = _parse_remembered if has_tail and json_length <= 1024 else _parse
    envelope, data = parse(text, max_json_depth)
    if envelope.binary_data_size is None and not has_tail:
        flat = _from_json(data, envelope.dtype, envelope.shape, text)
    elif data is None:
        flat = _from_binary(body, json_length, envelope)
    else:
        raise TensorError("inputs[0] has both data and a binary tensor; it must have one of them")
    if not flat.size and math.prod(filter(None, envelope.shape)) > 2**31:
        raise TensorError(
            f"inputs[0].shape is {envelope.shape}; its sizes above 0 must multiply to at most 2**31"
        )
    return envelope, {envelope.input_name: flat.reshape(envelope.shape)}


def _parse(text: bytes, max_json_depth: int) -> tuple[Envelope, Any]:
    try:
        message: InferenceRequest = _validate(json.parse(text, max_json_depth))
    except FormatError as error:
        raise RequestError(str(error)) from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise _ERRORS_UNDER.get(problem["loc"][:1], RequestError)(explain(problem)) from None

    tensor = message["inputs"][0]
    parameters = cast(dict[str, Any], message.get("parameters") or {})
    binary_output = parameters.get("binary_data_output", False)
    for output in message.get("outputs") or ():
        binary_output = (output.get("parameters") or {}).get("binary_data", binary_output)
    for name, value in parameters.items():
        if type(value) in (list, dict):
            raise ParameterError(
                f"{name} is {shown(value)}; it must be a number, string or boolean"
            )
    size = (tensor.get("parameters") or {}).get("binary_data_size")
    envelope = Envelope(
        tensor["name"],
        DTYPES[tensor["datatype"]],
        [values.integer(n, "inputs[0].shape", 0, 2**31, TensorError) for n in tensor["shape"]],
        None if size is None else values.integer(size, "binary_data_size", 0, 2**62, TensorError),
        {name: value for name, value in parameters.items() if name in PARAMETERS},
        message.get("id"),
        binary_output,
    )
    return envelope, tensor.get("data")


# A binary client tends to send the same JSON ahead of each tensor.
_parse_remembered = lru_cache(maxsize=256)(_parse)


def _from_binary(body: bytes, offset: int, envelope: Envelope) -> Array:
    dtype, size = envelope.dtype, envelope.binary_data_size
    needed = math.prod(envelope.shape) * dtype.itemsize
    if size != needed:
        raise TensorError(
            f"inputs[0].parameters.binary_data_size is {shown(size)}; "
            f"it must be {needed} for {dtype.name} of shape {envelope.shape}"
        )
    if len(body) - offset != needed:
        raise TensorError(
            f"binary_data_size is {needed}, but {len(body) - offset} bytes follow the JSON, "
            "whose length Inference-Header-Content-Length must give"
        )
    flat = np.frombuffer(body, dtype, offset=offset)
    return flat if dtype.itemsize == 1 or flat.flags.aligned else flat.copy()


def _from_json(data: Any, dtype: np.dtype[Any], shape: list[int], text: bytes) -> Array:
    field = "inputs[0].data"
    if not isinstance(data, list):
        raise TensorError(f"{field} is {shown(data)}; it must be a list of numbers")
    if data and isinstance(data[0], list):
        data = _flattened(data, shape)
    if len(data) != math.prod(shape):
        raise TensorError(
            f"{field} has {len(data)} values; it must have {math.prod(shape)} for shape {shape}"
        )
    # Packing refuses whatever doesn't fit, except booleans. Zero bytes mean text that isn't UTF-8.
    if b"true" not in text and b"false" not in text and b"\0" not in text:
        with suppress(struct.error, OverflowError, TypeError, ValueError):
            if dtype == np.uint8:
                return np.frombuffer(bytearray(data), dtype)
            return np.frombuffer(struct.Struct(f"<{len(data)}{dtype.char}").pack(*data), dtype)
    return _checked(data, field, dtype)


def _checked(data: list[Any], field: str, dtype: np.dtype[Any]) -> Array:
    """The slower way, which takes 3.0 for 3 and names the value at fault."""
    if not set(map(type, data)) <= {int, float}:
        at = next(index for index, value in enumerate(data) if type(value) not in (int, float))
        raise TensorError(f"{field}[{at}] is {shown(data[at])}; it must be a number")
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
