"""What a model's callers depend on, and the protocol's names for tensor types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel

from sparse8.spec import ChainState, ModelState

if TYPE_CHECKING:
    from sparse8.spec.network import NetworkState, TensorSpec

#: The names of a chain's one input and one output.
INPUT, OUTPUT = "input", "output"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
DATATYPE_OF = {dtype: datatype for datatype, dtype in DTYPES.items()}
QParams = tuple[float, int]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


@dataclass(frozen=True)
class Signature:
    """A chain's datatypes are those that need no parameters."""

    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    #: By 8-bit input, the stored scale and zero point that give its bytes their meaning.
    input_qparams: dict[str, QParams] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None
    #: Of a text model.
    task: str | None = None


def signature_of(state: ModelState) -> Signature:
    metadata, text = state.metadata, state.metadata.text
    return replace(
        _TENSORS_OF[state.kind](state),
        columns=metadata.columns,
        labels=metadata.labels or (text.labels if text else None) or None,
        task=text.task if text else None,
    )


def _chain_tensors(chain: ChainState) -> Signature:
    first, last = chain[0], chain[-1]
    x = "UINT8" if first.input_scale else "FP32"
    y = "UINT8" if first.input_scale and last.output_scale else "FP32"
    return Signature(
        [TensorMetadata(name=INPUT, datatype=x, shape=[-1, first.in_features])],
        [TensorMetadata(name=OUTPUT, datatype=y, shape=[-1, last.out_features])],
        {INPUT: (first.input_scale, first.input_zero_point or 0)} if first.input_scale else {},
    )


def _network_tensors(network: "NetworkState") -> Signature:
    return Signature(
        _described(network.inputs), _described(network.outputs), _input_qparams(network)
    )


def _input_qparams(network: "NetworkState") -> dict[str, QParams]:
    """Of the 8-bit inputs that a layer or a DequantizeLinear reads with one constant scale."""
    from onnx.numpy_helper import to_array  # a server of chains never imports onnx

    names = {spec.name for spec in network.inputs if spec.dtype.itemsize == 1}
    found = {}
    for use in network.uses:
        if use.input in names and (qparams := use.call(network.layers[use.layer]).input_qparams):
            found[use.input] = qparams
    constants = {tensor.name: tensor for tensor in network.model.graph.initializer}
    for node in network.model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input and node.input[0] in names:
            given = [to_array(constants[name]) for name in node.input[1:] if name in constants]
            if given and all(each.size == 1 for each in given):
                found[node.input[0]] = given[0].item(), given[1].item() if given[1:] else 0
    return found


def _described(specs: "Sequence[TensorSpec]") -> list[TensorMetadata]:
    return [
        TensorMetadata(name=spec.name, datatype=DATATYPE_OF[spec.dtype], shape=_shape(spec))
        for spec in specs
    ]


def _shape(spec: "TensorSpec") -> list[int]:
    """The protocol has no way to say that a rank is unknown."""
    return [-1] if spec.shape is None else [-1 if size is None else size for size in spec.shape]


_TENSORS_OF: dict[str, Callable[[Any], Signature]] = {
    "chain": _chain_tensors,
    "network": _network_tensors,
}
