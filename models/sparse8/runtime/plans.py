"""A call's parameters in the form that the kernels take, and a cache of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from sparse8.kernels import constants, structs
from sparse8.kernels.stages import activations
from sparse8.spec.call_resolution import LayerCall, resolve
from sparse8.spec.parameters import Defaults, QParams, zero_point_shift
from sparse8.spec.values import Array

_NO_QPARAMS = 1.0, 0


@dataclass(frozen=True, slots=True)
class LayerPlan:
    call: LayerCall
    #: The kernels' code for the output's type, and their record of the qparams and the activation.
    datatype: int
    quantization: Array
    is_dynamic: bool
    #: Equal for plans that make the same bytes of one input and, if they choose, the same records.
    input_key: tuple[Any, ...]

    @classmethod
    def of(cls, call: LayerCall) -> "LayerPlan":
        qparams = *(call.input_qparams or _NO_QPARAMS), *(call.output_qparams or _NO_QPARAMS)
        activation = activations.CODES[call.activation]
        record = np.array([(*qparams, activation)], structs.RowQuantization.dtype)
        input_key = call.input_qparams or (call.by_row, call.options, record.tobytes())
        datatype = constants.DATATYPE_CODES[call.output_dtype]
        return cls(call, datatype, record, call.input_qparams is None, input_key)


@dataclass(frozen=True, slots=True)
class Plan:
    """A checked call on a chain, for one type of input."""

    layers: tuple[LayerPlan, ...]
    output_dtype: np.dtype[Any]
    #: The scale and zero point of an 8-bit output, in its own datatype.
    output_qparams: QParams | None

    @classmethod
    def of(cls, calls: Sequence[LayerCall]) -> "Plan":
        dtype, qparams = calls[-1].output_dtype, calls[-1].output_qparams
        if qparams:
            qparams = qparams[0], qparams[1] - zero_point_shift(dtype)
        return cls(tuple(map(LayerPlan.of, calls)), np.dtype(dtype), qparams)


class PlanCache:
    """Plans calls on one chain of layers. Callers repeat their parameters, so it caches some."""

    def __init__(self, layers: Sequence[Defaults]) -> None:
        @lru_cache(maxsize=64, typed=True)
        def cached(dtype: np.dtype[Any], /, **parameters: Any) -> Plan:
            if not all(value is None or np.isscalar(value) for value in parameters.values()):
                raise TypeError("an array or a tensor may change between calls")
            return Plan.of(resolve(layers, np.dtype(dtype), parameters))

        self._layers, self._cached = layers, cached

    def plan(self, dtype: np.dtype[Any], parameters: Mapping[str, Any]) -> Plan:
        try:
            return self._cached(dtype, **parameters)
        except TypeError:
            return Plan.of(resolve(self._layers, np.dtype(dtype), parameters))
