"""Resolves a call's parameters and the layers' defaults into what each layer's kernels need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sparse8 import values
from sparse8.errors import ParameterError, TensorError, shown
from sparse8.kernels import floats
from sparse8.kernels.records import RowQuantization
from sparse8.state import ACTIVATIONS, LayerState
from sparse8.values import Array

Pair = tuple[float, int]

#: In the order of the kernels' codes.
DATATYPES: dict[str, type[np.generic]] = {
    "UINT8": np.uint8,
    "INT8": np.int8,
    "FP32": np.float32,
    "INT32": np.int32,
}
DYNAMIC_OPTIONS = {
    "preserve_sparsity": floats.PRESERVE_SPARSITY,
    "force_scale_power_of_two": floats.POWER_OF_TWO,
    "reduce_range": floats.REDUCE_RANGE,
}
NAMES = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("output_datatype", "activation", "dynamic", *DYNAMIC_OPTIONS),
)


class Defaults(NamedTuple):
    """What a layer stores for the call. Zero points are those of uint8 tensors."""

    input_scale: float | None
    input_zero_point: int | None
    output_scale: float | None
    output_zero_point: int | None
    activation: str | None

    @classmethod
    def of(cls, state: LayerState) -> "Defaults":
        return cls(*(getattr(state, name) for name in cls._fields))

    def pair(self, side: str) -> Pair | None:
        scale = getattr(self, f"{side}_scale")
        return None if scale is None else (scale, getattr(self, f"{side}_zero_point"))


@dataclass(frozen=True, slots=True)
class Step:
    """One layer's share of a call. Zero points are those of uint8 tensors."""

    input_dtype: type[np.generic]
    #: None if it is chosen from the data, by tensor or by row, with `options`.
    input_pair: Pair | None
    by_row: bool
    options: int
    output_dtype: type[np.generic]
    datatype: int
    quantization: Array


@dataclass(frozen=True, slots=True)
class Plan:
    steps: tuple[Step, ...]
    output_dtype: np.dtype[Any]
    #: The pair of an 8-bit output, in its own datatype.
    output_pair: Pair | None


def zero_point_shift(dtype: Any) -> int:
    """What turns a zero point of this datatype into the uint8 one."""
    return 128 if dtype == np.int8 else 0


def given_pair(scale: Any, zero_point: Any, dtype: Any, prefix: str = "") -> Pair:
    shift = zero_point_shift(dtype)
    field = f"{prefix}zero_point"
    return (
        values.scale(scale, f"{prefix}scale", ParameterError),
        values.integer(zero_point, field, -shift, 255 - shift, ParameterError) + shift,
    )


def dynamic_options(given: Mapping[str, Any]) -> int:
    return sum(
        bit
        for name, bit in DYNAMIC_OPTIONS.items()
        if values.boolean(given.get(name, False), name, ParameterError)
    )


def _pair(given: Mapping[str, Any], side: str, dtype: Any) -> Pair | None:
    names = f"{side}_scale", f"{side}_zero_point"
    for name, other in (names, names[::-1]):
        if name in given and other not in given:
            raise ParameterError(
                f"{name} is {shown(given[name])} but {other} is absent; give both or neither"
            )
    if names[0] not in given:
        return None
    return given_pair(given[names[0]], given[names[1]], dtype, f"{side}_")


def _choice(given: Mapping[str, Any], name: str, allowed: tuple[str, ...]) -> str | None:
    return values.choice(given[name], name, allowed, ParameterError) if name in given else None


def _input_dtype(dtype: np.dtype[Any]) -> type[np.generic]:
    if dtype.kind == "f":
        return np.float32
    if dtype.kind not in "iu" or dtype.itemsize != 1:
        raise TensorError(f"the input is of type {dtype}; it must be uint8, int8 or float")
    return np.int8 if dtype.kind == "i" else np.uint8


def _output(
    given: Mapping[str, Any], stored: Defaults, integer_input: bool
) -> tuple[str, Pair | None]:
    """The last layer's datatype and output pair."""
    quantized = "output_scale" in given or (integer_input and stored.output_scale is not None)
    datatype = _choice(given, "output_datatype", tuple(DATATYPES))
    datatype = datatype or ("UINT8" if quantized else "FP32")
    pair = _pair(given, "output", DATATYPES[datatype])
    if datatype in ("FP32", "INT32"):
        if pair:
            raise ParameterError(
                f"output_scale and output_zero_point have no effect with output_datatype "
                f"{datatype}; leave them out, or ask for UINT8 or INT8"
            )
        return datatype, None
    pair = pair or stored.pair("output")
    if not pair:
        raise ParameterError(
            f"output_datatype is {datatype}, which needs output_scale and output_zero_point; "
            "the layer stores none, so give them in the call"
        )
    return datatype, pair


def _resolve(
    layers: Sequence[Defaults], dtype: np.dtype[Any], parameters: Mapping[str, Any]
) -> Plan:
    for name in parameters:
        if name not in NAMES:
            known = ", ".join(NAMES)
            raise ParameterError(f"the parameter {shown(name)} is unknown; they are {known}")
    given = {name: value for name, value in parameters.items() if value is not None}
    arriving = _input_dtype(dtype)
    carried = _pair(given, "input", arriving)
    dynamic = _choice(given, "dynamic", ("tensor", "row"))
    options = dynamic_options(given)
    last_activation = _choice(given, "activation", ACTIVATIONS)
    last_output = _output(given, layers[-1], integer_input=arriving is not np.float32)

    steps = []
    for index, stored in enumerate(layers, start=1):
        is_float = arriving is np.float32
        input_pair = carried or (None if is_float and dynamic else stored.pair("input"))
        if not (input_pair or is_float):
            raise ParameterError(
                f"{dtype} input needs input_scale and input_zero_point; "
                "the layer stores none, so give them in the call"
            )
        if index == len(layers):
            (datatype, carried), activation = last_output, last_activation or stored.activation
        else:
            carried, activation = stored.pair("output"), stored.activation
            datatype = "UINT8" if carried else "FP32"
        pairs = *(input_pair or (1, 0)), *(carried or (1, 0))
        record = np.array(
            [(*pairs, ACTIVATIONS.index(activation or "none"))], RowQuantization.dtype
        )
        leaving, code = DATATYPES[datatype], list(DATATYPES).index(datatype)
        steps.append(Step(arriving, input_pair, dynamic == "row", options, leaving, code, record))
        arriving = leaving

    _refuse_the_idle(given, steps)
    output_pair = carried and (carried[0], carried[1] - zero_point_shift(arriving))
    return Plan(tuple(steps), np.dtype(arriving), output_pair)


def _refuse_the_idle(given: Mapping[str, Any], steps: Sequence[Step]) -> None:
    if all(step.input_pair for step in steps):
        for name in ("dynamic", *DYNAMIC_OPTIONS):
            if given.get(name):
                raise ParameterError(
                    f"{name} is {shown(given[name])}, which has no effect: no layer chooses its "
                    "input pair here. One does for float input with no input pair in the call, "
                    "if it stores none or dynamic is given"
                )
    if steps[-1].output_dtype is np.int32:
        if not steps[-1].input_pair:
            raise ParameterError(
                "output_datatype is INT32, which needs input_scale and input_zero_point: "
                "sums under a pair that was chosen from the data have no meaning"
            )
        if given.get("activation", "none") != "none":
            raise ParameterError(
                f"activation is {shown(given['activation'])}, which has no effect with "
                "output_datatype INT32; leave it out"
            )


class Resolver:
    """Plans calls on one chain of layers. Callers repeat their parameters, so it remembers some."""

    def __init__(self, layers: Sequence[Defaults]) -> None:
        @lru_cache(maxsize=64, typed=True)
        def remembered(dtype: np.dtype[Any], /, **parameters: Any) -> Plan:
            if not all(value is None or np.isscalar(value) for value in parameters.values()):
                raise TypeError("an array or a tensor may change between calls")
            return _resolve(layers, np.dtype(dtype), parameters)

        self._layers, self._remembered = layers, remembered

    def plan(self, dtype: np.dtype[Any], parameters: Mapping[str, Any]) -> Plan:
        try:
            return self._remembered(dtype, **parameters)
        except TypeError:
            return _resolve(self._layers, np.dtype(dtype), parameters)
