"""The schemas of an inference request and its response.

They are typed dicts, which pydantic validates several times faster than models. A field marked
`SkipValidation` is checked later, by NumPy or by the library, with a better message.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired

from pydantic import (
    ConfigDict,
    Field,
    SkipValidation,
    StrictBool,
    StrictStr,
    WithJsonSchema,
    with_config,
)
from typing_extensions import TypedDict

from sparse8.errors import shown
from sparse8.spec import PARAMETERS
from sparse8_service.registry.signature import DTYPES

_MAX_TENSORS = 1024
_closed = with_config(ConfigDict(extra="forbid"))
Scale = SkipValidation[Annotated[float, Field(gt=0)]]
ZeroPoint = SkipValidation[Annotated[int, Field(ge=-128, le=255)]]
Count = Annotated[int, Field(ge=0)]
if TYPE_CHECKING:
    Datatype = str
else:
    Datatype = Literal[tuple(DTYPES)]
Flag = SkipValidation[bool]
Ignored = Annotated[Any, Field(description="Accepted for the protocol's sake; it has no effect.")]
_ITEM_TYPES = "number", "boolean", "string", "array"
Data = Annotated[
    Any,
    WithJsonSchema(
        {
            "type": "array",
            "items": {"anyOf": [{"type": each} for each in _ITEM_TYPES]},
            "description": "Row-major, flat or nested. Absent for a binary tensor.",
        }
    ),
]


def _one_of(choices: tuple[str, ...]) -> Any:
    return Annotated[Literal[choices], SkipValidation]


_ANNOTATIONS: dict[type, Any] = {float: Scale, int: ZeroPoint, bool: Flag}
_CALL_FIELDS = {
    name: _one_of(each.choices) if each.choices else _ANNOTATIONS[each.kind]
    for name, each in PARAMETERS.items()
}
CallParameters = TypedDict("CallParameters", _CALL_FIELDS, total=False)  # type: ignore[misc]


@_closed
class Parameters(CallParameters, total=False):
    """The call's parameters. One that is absent takes the layer's default.

    A network takes only `dynamic`, and texts only `prompt_name` and `truncate`.
    """

    prompt_name: StrictStr
    truncate: StrictBool
    binary_data_output: StrictBool
    content_type: Ignored
    priority: Ignored
    sequence_id: Ignored
    sequence_start: Ignored
    sequence_end: Ignored
    timeout: Ignored


@_closed
class InputParameters(TypedDict, total=False):
    binary_data_size: SkipValidation[Count]
    content_type: Ignored


@_closed
class Input(TypedDict):
    """A chain takes one, named `input`, as UINT8, INT8 or floats. A network has its own.

    A text model also takes `text` and `text_pair`, as BYTES.
    """

    name: str
    datatype: Datatype
    shape: Annotated[list[SkipValidation[Count]], Field(max_length=32)]
    data: NotRequired[Data]
    parameters: NotRequired[InputParameters | None]


@_closed
class RequestedOutputParameters(TypedDict, total=False):
    binary_data: StrictBool
    classification: Annotated[
        int,
        Field(ge=0, strict=True, description='Give this many highest values, as "value:index".'),
    ]
    content_type: Ignored


@_closed
class RequestedOutput(TypedDict):
    name: str
    parameters: NotRequired[RequestedOutputParameters | None]


class InferenceRequest(TypedDict):
    id: NotRequired[Annotated[str, Field(max_length=1024)] | None]
    inputs: Annotated[list[Input], Field(min_length=1, max_length=_MAX_TENSORS)]
    outputs: NotRequired[Annotated[list[RequestedOutput], Field(max_length=_MAX_TENSORS)] | None]
    parameters: NotRequired[Parameters | None]


class OutputParameters(TypedDict, total=False):
    """An 8-bit output has `scale` and `zero_point`; a binary one has `binary_data_size`."""

    scale: float
    zero_point: int
    binary_data_size: int


class Output(TypedDict):
    name: str
    datatype: Datatype
    shape: list[int]
    parameters: NotRequired[OutputParameters]
    data: NotRequired[Data]


class InferenceResponse(TypedDict):
    model_name: str
    model_version: str
    id: NotRequired[str]
    outputs: list[Output]


_FIELDS_AT: dict[tuple[str | int, ...], type] = {
    ("parameters",): Parameters,
    ("inputs", 0): Input,
    ("inputs", 0, "parameters"): InputParameters,
    ("outputs", 0): RequestedOutput,
    ("outputs", 0, "parameters"): RequestedOutputParameters,
}


def explain(problem: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as a message that names the field, the value and the rule."""
    location = tuple(problem["loc"])
    if problem["type"] == "extra_forbidden":
        place = tuple(0 if isinstance(step, int) else step for step in location[:-1])
        known = ", ".join(_FIELDS_AT[place].__annotations__)
        return f"{shown(location[-1])} is unknown in {_path(location[:-1])}; it takes {known}"
    if problem["type"] == "missing":
        return f"{_path(location)} is required"
    rule = problem["msg"].replace("Input should", "it must").replace("List should", "it must")
    # Where tensors are expected, the value may hold a user's text, which must stay out of the log.
    may_hold_text = location[:1] in ((), ("inputs",)) and len(location) <= 2
    found = described(problem["input"]) if may_hold_text else shown(problem["input"])
    return f"{_path(location)} is {found}; {rule}"


def described(value: object) -> str:
    """A value as `shown` gives it, unless it could hold text."""
    kinds: dict[type, str] = {str: "a string", dict: "an object"}
    if isinstance(value, list) and value:
        return f"a list of {len(value)}"
    return kinds.get(type(value)) or shown(value)


def _path(location: tuple[str | int, ...]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return "".join(steps).lstrip(".") or "the body"
