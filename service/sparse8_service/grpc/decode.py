"""From a `ModelInferRequest` to named input arrays.

What the message says is put in the form of an HTTP body and checked as one, so that both
transports refuse the same requests in the same words.
"""

import math
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from sparse8.errors import LimitError, TensorError, option, shown
from sparse8.spec import PARAMETERS, Array, values
from sparse8_service.grpc import wire
from sparse8_service.grpc.messages import message_class
from sparse8_service.http.protocol import strings
from sparse8_service.http.protocol.decode import (
    Envelope,
    envelope_of,
    from_binary,
    shape_of,
    validated,
)
from sparse8_service.registry.signature import DTYPES

_Request = message_class("ModelInferRequest")
_NAME, _VERSION, _ID, _RAW = map(wire.tag_of, (1, 2, 3, 7))
_MAX_FIELDS = 4096
# More than a valid tensor has of sizes or of parameters, so the excess need not be read.
_ENOUGH = 64
_SHORT = 1024
# Between two pieces another thread can take the interpreter.
_PIECE = 2**16
#: For each datatype, its field of `InferTensorContents` and that field's own type.
_CONTENTS = {
    "BOOL": ("bool_contents", "?"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "i4")),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "u4")),
    "INT64": ("int64_contents", "i8"),
    "UINT64": ("uint64_contents", "u8"),
    "FP32": ("fp32_contents", "f4"),
    "FP64": ("fp64_contents", "f8"),
    "BYTES": ("bytes_contents", "O"),
}


class Outline(NamedTuple):
    """A message, cut up but not yet parsed."""

    model: str
    version: str
    id: str
    #: Every other field but the raw tensors.
    header: bytes
    #: Where each raw tensor starts and ends.
    spans: list[tuple[int, int]]


class _MessageInput(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: list[int]
    #: Its values, unless they are raw.
    array: Array | None


def outline(message: bytes, max_header_bytes: int) -> Outline:
    texts = {_NAME: "", _VERSION: "", _ID: ""}
    spans, others, size = [], [], 0
    for tag, start, at, end in wire.fields(message, _MAX_FIELDS):
        if tag == _RAW:
            spans.append((at, end))
            continue
        size += end - start
        if size > max_header_bytes:
            raise LimitError(
                f"the message has {size} bytes or more besides raw_input_contents; "
                f"{option('max_infer_json_bytes')} allows at most {max_header_bytes:d}, "
                "so send tensors raw"
            )
        if tag in texts:
            texts[tag] = message[at:end].decode(errors="replace")
        if tag not in texts or end - at > _SHORT:  # a long id is for the checks to judge
            others.append(message[start:end])
    return Outline(texts[_NAME], texts[_VERSION], texts[_ID], b"".join(others), spans)


def decode(message: bytes, parts: Outline) -> tuple[Envelope, dict[str, Array]]:
    parse = _parse_remembered if parts.spans and len(parts.header) <= _SHORT else _parse
    envelope, tensors = parse(parts.header, len(parts.spans))
    inputs, spans = {}, iter(parts.spans)
    for name, dtype, shape, array in tensors:
        if array is None and dtype == strings.BYTES:
            array = strings.from_raw(memoryview(message)[slice(*next(spans))], name, shape)
        elif array is None:
            start, end = next(spans)
            needed = math.prod(shape) * dtype.itemsize
            if end - start != needed:
                raise TensorError(
                    f"in the input {shown(name)}, raw_input_contents has {end - start} bytes; "
                    f"it must have {needed} for {dtype.name} of shape {shape}"
                )
            array = from_binary(message, start, needed, dtype, name).reshape(shape)
        inputs[name] = array
    return envelope, inputs


def _parse(header: bytes, raw_count: int) -> tuple[Envelope, list[_MessageInput]]:
    try:
        request = _Request.FromString(header)
    except DecodeError:
        raise wire.malformed() from None
    message = validated(_document(request))
    envelope = envelope_of(message)
    tensors: dict[str, _MessageInput] = {}
    for index, (given, sent) in enumerate(zip(message["inputs"], request.inputs, strict=True)):
        name, datatype, field = given["name"], given["datatype"], f"inputs[{index}]"
        if name in tensors:
            raise TensorError(f"the input {shown(name)} is given twice; give it once")
        try:
            shape = shape_of(given, field)
            is_raw = raw_count and not sent.contents.ListFields()
            array = None if is_raw else _typed(sent.contents, f"{field}.contents", datatype, shape)
        except TensorError as error:
            raise TensorError(f"in the input {shown(name)}, {error}") from None
        tensors[name] = _MessageInput(name, DTYPES[datatype], shape, array)
    wanted = sum(tensor.array is None for tensor in tensors.values())
    if wanted != raw_count:
        raise TensorError(
            f"raw_input_contents has {raw_count} entries; it must have {wanted}, "
            "one for each input that has no contents"
        )
    return envelope, list(tensors.values())


# A client tends to send the same header with each tensor.
_parse_remembered = lru_cache(maxsize=256)(_parse)


def _document(request: Any) -> dict[str, Any]:
    parameters = _parameters(request.parameters)
    parameters.pop("triton_enable_empty_final_response", None)  # every response here is final
    for name, value in parameters.items():
        # KServe's client can send no float.
        if isinstance(value, str) and name in PARAMETERS and PARAMETERS[name].kind is float:
            with suppress(ValueError):
                parameters[name] = float(value)
    inputs = [
        {
            "name": each.name,
            "datatype": each.datatype,
            "shape": each.shape[:_ENOUGH],
            "parameters": _parameters(each.parameters),
        }
        for each in request.inputs
    ]
    outputs = [
        {"name": each.name, "parameters": _parameters(each.parameters)} for each in request.outputs
    ]
    return {"id": request.id, "parameters": parameters, "inputs": inputs, "outputs": outputs}


def _parameters(given: Any) -> dict[str, Any]:
    found = {}
    for name in islice(given, _ENOUGH):
        choice = given[name].WhichOneof("parameter_choice")
        found[name] = getattr(given[name], choice) if choice else None
    return found


def _typed(contents: Any, field: str, datatype: str, shape: list[int]) -> Array:
    count, dtype = math.prod(shape), DTYPES[datatype]
    filled = [descriptor.name for descriptor, _ in contents.ListFields()]
    if not filled and not count:
        return np.empty(shape, dtype)
    if datatype not in _CONTENTS:
        raise TensorError(f"{field} has no field for {datatype}; send it in raw_input_contents")
    own, wide = _CONTENTS[datatype]
    if others := [name for name in filled if name != own]:
        raise TensorError(f"{field} has {others[0]}; for {datatype} it must have only {own}")
    data, field = getattr(contents, own), f"{field}.{own}"
    if len(data) != count:
        raise TensorError(f"{field} has {len(data)} values; it must have {count} for shape {shape}")
    if dtype == strings.BYTES:
        return strings.from_list(data, field, shape)
    flat = np.empty(count, wide)
    for start in range(0, count, _PIECE):
        flat[start : start + _PIECE] = data[start : start + _PIECE]
    if flat.dtype != dtype:
        flat = values.integers(flat, field, dtype, TensorError)
    return flat.reshape(shape)
