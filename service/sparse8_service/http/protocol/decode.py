"""From a request's bytes to its named input arrays."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from pydantic import TypeAdapter, ValidationError

from sparse8.errors import FormatError, ParameterError, TensorError, shown
from sparse8.formats import json
from sparse8.spec import PARAMETERS, Array, values
from sparse8_service.core.memory_budget import JSON_GROWTH
from sparse8_service.errors import RequestError
from sparse8_service.http.protocol import strings
from sparse8_service.http.protocol.json_data import from_json, may_hold_booleans
from sparse8_service.http.protocol.messages import InferenceRequest, Input, explain
from sparse8_service.registry.signature import DTYPES, TensorMetadata

Body = bytes | memoryview
_ERRORS_UNDER: dict[object, values.Raises] = {
    ("parameters",): ParameterError,
    ("inputs",): TensorError,
}
_MODEL_PARAMETERS = {*PARAMETERS, "prompt_name", "truncate"}
_validate = TypeAdapter(InferenceRequest).validator.validate_python


@dataclass(slots=True)
class Envelope:
    """What a request's JSON says, apart from its inputs."""

    parameters: dict[str, Any]
    id: str | None
    #: For each output that is asked for by name, whether it is to be binary.
    outputs: dict[str, bool]
    #: The same for all the outputs, if none is named.
    binary_output: bool
    #: How many times their own size the outputs take once encoded, at most.
    growth: int
    #: For each output that is to be classified, how many classes to give.
    classes: dict[str, int]


class _Tensor(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: list[int]
    #: The values if they came as JSON; else they are `size` bytes at `offset` after the JSON.
    array: Array | None
    offset: int
    size: int


def decode(body: Body, json_length: int, max_json_depth: int) -> tuple[Envelope, dict[str, Array]]:
    """`body` is `json_length` bytes of JSON, then the binary tensors in the order of the inputs."""
    tail = len(body) - json_length
    parse = _parse_remembered if tail and json_length <= 1024 else _parse
    envelope, tensors, binary_size = parse(bytes(body[:json_length]), max_json_depth)
    if binary_size != tail:
        raise TensorError(
            f"the inputs' binary_data_size is {binary_size} in all, but {tail} bytes follow the "
            "JSON, whose length Inference-Header-Content-Length must give"
        )
    inputs = {}
    for name, dtype, shape, array, offset, size in tensors:
        if array is None and dtype == strings.BYTES:
            array = strings.from_raw(memoryview(body)[json_length + offset :][:size], name, shape)
        elif array is None:
            array = from_binary(body, json_length + offset, size, dtype, name).reshape(shape)
        inputs[name] = array
    return envelope, inputs


def decode_raw(body: Body, inputs: list[TensorMetadata]) -> tuple[Envelope, dict[str, Array]]:
    """Triton's raw request: the bytes of the model's one input, and no JSON."""
    raw = "Inference-Header-Content-Length is 0, so the body is one raw tensor"
    if len(inputs) > 1 or inputs[0].shape.count(-1) > 1:
        raise RequestError(f"{raw}; that needs a model with one input, of at most one free size")
    (tensor,) = inputs
    dtype = DTYPES[tensor.datatype]
    step = abs(math.prod(tensor.shape)) * dtype.itemsize
    if not step or (len(body) % step if -1 in tensor.shape else len(body) != step):
        raise TensorError(
            f"{raw}, but its {len(body)} bytes are not {tensor.datatype} of shape {tensor.shape}"
        )
    array = from_binary(body, 0, len(body), dtype, tensor.name).reshape(tensor.shape)
    return Envelope({}, None, {}, True, 1, {}), {tensor.name: array}


def _parse(text: bytes, max_json_depth: int) -> tuple[Envelope, list[_Tensor], int]:
    """Also gives the size of the binary tensors together."""
    try:
        message = validated(json.parse(text, max_json_depth))
    except FormatError as error:
        raise RequestError(str(error)) from None

    envelope = envelope_of(message)
    wary = may_hold_booleans(text)
    tensors: dict[str, _Tensor] = {}
    offset = 0
    for index, given in enumerate(message["inputs"]):
        name = given["name"]
        if name in tensors:
            raise TensorError(f"the input {shown(name)} is given twice; give it once")
        try:
            tensors[name] = _tensor(given, f"inputs[{index}]", offset, wary)
        except TensorError as error:
            raise TensorError(f"in the input {shown(name)}, {error}") from None
        offset += tensors[name].size
    return envelope, list(tensors.values()), offset


# A binary client tends to send the same JSON ahead of each tensor.
_parse_remembered = lru_cache(maxsize=256)(_parse)


def validated(document: Any) -> InferenceRequest:
    try:
        message: InferenceRequest = _validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _ERRORS_UNDER.get(problem["loc"][:1], RequestError)(explain(problem)) from None
    return message


def envelope_of(message: InferenceRequest) -> Envelope:
    parameters = cast(dict[str, Any], message.get("parameters") or {})
    for name, value in parameters.items():
        if type(value) in (list, dict):
            raise ParameterError(
                f"{name} is {shown(value)}; it must be a number, string or boolean"
            )
    binary_output = parameters.get("binary_data_output", False)
    outputs, classes = {}, {}
    for output in message.get("outputs") or ():
        if output["name"] in outputs:
            raise RequestError(f"the output {shown(output['name'])} is asked for twice")
        wishes = output.get("parameters") or {}
        outputs[output["name"]] = wishes.get("binary_data", binary_output)
        if wishes.get("classification"):
            classes[output["name"]] = wishes["classification"]
    all_binary = all(outputs.values()) if outputs else binary_output
    return Envelope(
        {name: value for name, value in parameters.items() if name in _MODEL_PARAMETERS},
        message.get("id"),
        outputs,
        binary_output,
        1 if all_binary else JSON_GROWTH,
        classes,
    )


def shape_of(given: Input, field: str) -> list[int]:
    shape = [values.integer(n, f"{field}.shape", 0, 2**31, TensorError) for n in given["shape"]]
    if 0 in shape and math.prod(filter(None, shape)) > 2**31:
        raise TensorError(
            f"{field}.shape is {shape}; its sizes above 0 must multiply to at most 2**31"
        )
    return shape


def _tensor(given: Input, field: str, offset: int, wary: bool) -> _Tensor:
    name, dtype, data = given["name"], DTYPES[given["datatype"]], given.get("data")
    shape = shape_of(given, field)
    size = (given.get("parameters") or {}).get("binary_data_size")
    if size is None:
        array = from_json(data, f"{field}.data", dtype, shape, wary).reshape(shape)
        return _Tensor(name, dtype, shape, array, 0, 0)
    if data is not None:
        raise TensorError(f"{field} has both data and a binary tensor; it must have one of them")
    size = values.integer(size, "binary_data_size", 0, 2**62, TensorError)
    needed = size if dtype == strings.BYTES else math.prod(shape) * dtype.itemsize
    if size != needed:
        raise TensorError(
            f"{field}.parameters.binary_data_size is {shown(size)}; "
            f"it must be {needed} for {dtype.name} of shape {shape}"
        )
    return _Tensor(name, dtype, shape, None, offset, needed)


def from_binary(body: Body, offset: int, size: int, dtype: np.dtype[Any], name: str) -> Array:
    flat = np.frombuffer(body, dtype, size // dtype.itemsize, offset)
    if dtype.kind == "b":
        raw = flat.view(np.uint8)
        values.require(raw <= 1, raw, f"the input {shown(name)}", "0 or 1", TensorError)
    return flat if dtype.itemsize == 1 or flat.flags.aligned else flat.copy()
