"""Resolves a call's parameters and the layers' defaults into what each layer must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparse8.advice import option
from sparse8.errors import ParameterError, TensorError, shown
from sparse8.spec import values
from sparse8.spec.activations import NONE
from sparse8.spec.parameters import (
    DATATYPES,
    DYNAMIC_OPTIONS,
    ONNX_RULE,
    PARAMETERS,
    Defaults,
    QParams,
    dynamic_options,
    given_qparams,
)


@dataclass(frozen=True, slots=True)
class LayerCall:
    """One layer's share of a call. Zero points are those of uint8 tensors."""

    input_dtype: type[np.generic]
    #: None if it is chosen from the data, by tensor or by row, with `options`.
    input_qparams: QParams | None
    by_row: bool
    options: int
    activation: str
    output_dtype: type[np.generic]
    #: None unless the output is 8-bit.
    output_qparams: QParams | None


def resolve(
    layers: Sequence[Defaults], dtype: np.dtype[Any], parameters: Mapping[str, Any]
) -> list[LayerCall]:
    for name in parameters:
        if name not in PARAMETERS:
            known = ", ".join(PARAMETERS)
            raise ParameterError(f"the parameter {shown(name)} is unknown; they are {known}")
    given = {name: value for name, value in parameters.items() if value is not None}
    arriving = _input_dtype(dtype)
    carried = _qparams(given, "input", arriving)
    dynamic = _choice(given, "dynamic")
    options = dynamic_options(given)
    last_activation = _choice(given, "activation")
    last_output = _output(given, layers[-1], integer_input=arriving is not np.float32)

    calls = []
    for position, stored in enumerate(layers, start=1):
        is_float = arriving is np.float32
        mode = dynamic or stored.dynamic
        input_qparams = carried or (None if is_float and mode else stored.qparams("input"))
        if not (input_qparams or is_float):
            raise ParameterError(
                f"{dtype} input needs {_qparams_names('input')}; "
                "the layer stores none, so give them in the call"
            )
        if position == len(layers):
            datatype, carried = last_output
            activation = last_activation or stored.activation or NONE
        else:
            carried = stored.qparams("output")
            datatype = "UINT8" if carried else "FP32"
            activation = stored.activation or NONE
        by_row = mode == "row"
        rule = options or (ONNX_RULE if stored.dynamic_rule == "onnx" else 0)
        leaving = DATATYPES[datatype]
        calls.append(LayerCall(arriving, input_qparams, by_row, rule, activation, leaving, carried))
        arriving = leaving

    _refuse_unused(given, calls)
    return calls


def _qparams_names(side: str) -> str:
    return f"{option(f'{side}_scale')} and {option(f'{side}_zero_point')}"


def _qparams(given: Mapping[str, Any], side: str, dtype: Any) -> QParams | None:
    names = f"{side}_scale", f"{side}_zero_point"
    for name, other in (names, names[::-1]):
        if name in given and other not in given:
            raise ParameterError(
                f"{option(name)} is {shown(given[name])} but {option(other)} is absent; "
                "give both or neither"
            )
    if names[0] not in given:
        return None
    return given_qparams(given[names[0]], given[names[1]], dtype, f"{side}_")


def _choice(given: Mapping[str, Any], name: str) -> str | None:
    if name not in given:
        return None
    return values.choice(given[name], option(name), PARAMETERS[name].choices, ParameterError)


def _input_dtype(dtype: np.dtype[Any]) -> type[np.generic]:
    if dtype.kind == "f":
        return np.float32
    if dtype.kind not in "iu" or dtype.itemsize != 1:
        raise TensorError(f"the input is of type {dtype}; it must be uint8, int8 or float")
    return np.int8 if dtype.kind == "i" else np.uint8


def _output(
    given: Mapping[str, Any], stored: Defaults, integer_input: bool
) -> tuple[str, QParams | None]:
    """The last layer's datatype and output qparams."""
    quantized = "output_scale" in given or (integer_input and stored.output_scale is not None)
    datatype = _choice(given, "output_datatype")
    datatype = datatype or ("UINT8" if quantized else "FP32")
    qparams = _qparams(given, "output", DATATYPES[datatype])
    if datatype in ("FP32", "INT32"):
        if qparams:
            raise ParameterError(
                f"{_qparams_names('output')} have no effect with {option('output_datatype')} "
                f"{datatype}; leave them out, or ask for UINT8 or INT8"
            )
        return datatype, None
    qparams = qparams or stored.qparams("output")
    if not qparams:
        raise ParameterError(
            f"{option('output_datatype')} is {datatype}, which needs {_qparams_names('output')}; "
            "the layer stores none, so give them in the call"
        )
    return datatype, qparams


def _refuse_unused(given: Mapping[str, Any], calls: Sequence[LayerCall]) -> None:
    if all(call.input_qparams for call in calls):
        for name in ("dynamic", *DYNAMIC_OPTIONS):
            if given.get(name):
                raise ParameterError(
                    f"{option(name)} is {shown(given[name])}, which has no effect: no layer "
                    "quantizes its input dynamically here. That takes float input, and no "
                    f"{option('input_scale')} in the call; a layer that stores one also needs "
                    f"{option('dynamic')}"
                )
    if calls[-1].output_dtype is np.int32:
        if not calls[-1].input_qparams:
            raise ParameterError(
                f"{option('output_datatype')} is INT32, which needs {_qparams_names('input')}: "
                "after dynamic quantization, the scale of the sums would be unknown"
            )
        if given.get("activation", NONE) != NONE:
            raise ParameterError(
                f"{option('activation')} is {shown(given['activation'])}, which has no effect with "
                f"{option('output_datatype')} INT32; leave it out"
            )
