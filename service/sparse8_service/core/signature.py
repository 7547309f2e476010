"""A model's named inputs and outputs, and the protocol's names for their types."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparse8.runtime import Network
from sparse8.spec import ChainState, ModelState
from sparse8_service.core.results import TensorMetadata
from sparse8_service.registry.residency import Resident

if TYPE_CHECKING:
    from sparse8.spec.network import TensorSpec
    from sparse8_service.registry.summaries import LayerSummary

#: The names of a chain's one input and one output.
INPUT, OUTPUT = "input", "output"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
DATATYPE_OF = {dtype: datatype for datatype, dtype in DTYPES.items()} | {np.dtype(object): "BYTES"}


class Interface(NamedTuple):
    """What a model's callers depend on. A chain's datatypes are those that need no parameters."""

    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    #: What a chain takes its 8-bit input to mean, unless the call says.
    input_qparams: tuple[float, int | None] | None = None


def interface_of(
    model: "Network | ModelState | list[LayerSummary]",
) -> Interface:
    if not isinstance(model, ChainState | list):
        network: Any = model
        return Interface(_described(network.inputs), _described(network.outputs))
    first, last = model[0], model[-1]
    x = "UINT8" if first.input_scale else "FP32"
    y = "UINT8" if first.input_scale and last.output_scale else "FP32"
    return Interface(
        [TensorMetadata(name=INPUT, datatype=x, shape=[-1, first.in_features])],
        [TensorMetadata(name=OUTPUT, datatype=y, shape=[-1, last.out_features])],
        (first.input_scale, first.input_zero_point) if first.input_scale else None,
    )


def signature_of(resident: Resident) -> Interface:
    return interface_of(resident.model if isinstance(resident.model, Network) else resident.layers)


def description_of(resident: Resident) -> dict[str, Any]:
    """The fields of a `results.Description`."""
    inputs, outputs, _ = signature_of(resident)
    fields: dict[str, Any] = {
        "name": resident.name,
        "version": str(resident.version),
        "kind": "chain",
        "inputs": inputs,
        "outputs": outputs,
        "layers": resident.layers,
    }
    model = resident.model
    if isinstance(model, Network):
        fields |= {"kind": "network", "dynamic": model.dynamic, "left_out": dict(model.left_out)}
    return fields


def _described(specs: "Sequence[TensorSpec]") -> list[TensorMetadata]:
    return [
        TensorMetadata(name=spec.name, datatype=DATATYPE_OF[spec.dtype], shape=_shape(spec))
        for spec in specs
    ]


def _shape(spec: "TensorSpec") -> list[int]:
    """The protocol has no way to say that a rank is unknown."""
    return [-1] if spec.shape is None else [-1 if size is None else size for size in spec.shape]
