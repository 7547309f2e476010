"""A network's definition: an ONNX graph in which each of our layers is one node.

Such a node means `output = layers[layer](input, **parameters)`. Its attributes are `layer`,
`input_datatype` and the call's parameters. Every other node is ONNX Runtime's to run.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
from onnx import helper

from sparse8.errors import Sparse8Error, StateError, shown
from sparse8.spec import values
from sparse8.spec.call_resolution import LayerCall, resolve
from sparse8.spec.metadata import NO_METADATA, Metadata
from sparse8.spec.model import ModelState
from sparse8.spec.parameters import DATATYPES, DYNAMIC_MODES
from sparse8.spec.state import LayerState

DOMAIN, LAYER_OPERATOR = "sparse8", "Linear"
_INPUT_DATATYPES = "FP32", "UINT8", "INT8"
_NODE_PARAMETERS = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("output_datatype", "activation"),
)
_ATTRIBUTE_TYPES = onnx.AttributeProto.FLOAT, onnx.AttributeProto.INT, onnx.AttributeProto.STRING
#: The element types that can enter or leave a network.
ELEMENT_TYPES: dict[int, np.dtype[Any]] = {
    helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.dtype(name)
    for name in ("bool", *values.ENCODED_DTYPES)
}


class TensorSpec(NamedTuple):
    """One of a network's inputs or outputs."""

    name: str
    dtype: np.dtype[Any]
    #: None is a free dimension. The whole shape is None if the graph gives no rank.
    shape: tuple[int | None, ...] | None
    #: The name of each free dimension, where it has one.
    dimensions: tuple[str | None, ...]

    def dimension(self, axis: int) -> str:
        """A free dimension's name. Dimensions that have one name have one size."""
        return self.dimensions[axis] or f"{self.name}[{axis}]"


class TensorQuantization(NamedTuple):
    """How an 8-bit tensor's values stand for real ones."""

    scale: float
    zero_point: int
    dtype: np.dtype[Any]


class LayerUse(NamedTuple):
    """What one of our nodes says."""

    layer: str
    input: str
    output: str
    input_datatype: str
    parameters: dict[str, Any]

    def call(self, layer: LayerState, **more: Any) -> LayerCall:
        dtype = np.dtype(DATATYPES[self.input_datatype])
        return resolve([layer.defaults], dtype, self.parameters | more)[0]


def layer_node(
    layer: str, input: str, output: str, input_datatype: str = "FP32", **parameters: Any
) -> onnx.NodeProto:
    """The node that applies a layer. Parameters that are None are left out."""
    attributes = {"layer": layer, "input_datatype": input_datatype, **parameters}
    return helper.make_node(LAYER_OPERATOR, [input], [output], domain=DOMAIN, **attributes)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def constant_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer}


def names_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = constant_names(graph) | {each.name for each in graph.input}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        read += [each.name for each in graph.output]
        names += [name for name in read if name not in own]
    return names


@dataclass(frozen=True, eq=False, repr=False)
class NetworkState(ModelState):
    """A validated network. Nothing may change `model` afterwards."""

    kind = "network"
    model: onnx.ModelProto
    layers: Mapping[str, LayerState]
    #: How a layer that quantizes its input dynamically does so, unless the call says.
    dynamic: str = "tensor"
    #: For each matrix product that stays on ONNX Runtime, by name, the reason.
    left_out: Mapping[str, str] = field(default_factory=dict)
    metadata: Metadata = NO_METADATA
    inputs: tuple[TensorSpec, ...] = field(init=False)
    outputs: tuple[TensorSpec, ...] = field(init=False)
    uses: tuple[LayerUse, ...] = field(init=False)

    def __post_init__(self) -> None:
        graph = self.model.graph
        values.choice(self.dynamic, "dynamic", DYNAMIC_MODES, StateError)
        _check_self_contained(graph)
        for function in self.model.functions:
            _check_self_contained(onnx.GraphProto(node=function.node), nested=True)
        _check_order(graph)
        layers = {name: LayerState.parse(state) for name, state in self.layers.items()}
        constants = constant_names(graph)
        derived = {
            "layers": layers,
            "left_out": dict(self.left_out),
            "inputs": tuple(
                tensor_spec(x, "input") for x in graph.input if x.name not in constants
            ),
            "outputs": tuple(tensor_spec(each, "output") for each in graph.output),
            "uses": tuple(_use(node, layers) for node in graph.node if node.domain == DOMAIN),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
        for part in ("inputs", "outputs", "layers"):
            if not derived[part]:
                raise StateError(f"the network has no {part}; it must have at least one")
        if idle := sorted(layers.keys() - {use.layer for use in self.uses}):
            raise StateError(f"no node applies the layer {shown(idle[0])}")

    @property
    def named_layers(self) -> Mapping[str, LayerState]:
        return self.layers

    def replace(self, **fields: Any) -> Self:
        return replace(self, **fields)


def _check_order(graph: onnx.GraphProto) -> None:
    """Each tensor has one source, which comes before its readers."""
    for side, declared in (("input", graph.input), ("output", graph.output)):
        if len({each.name for each in declared}) < len(declared):
            raise StateError(f"two of the graph's {side}s have one name")
    known = constant_names(graph) | {each.name for each in graph.input}
    for node in graph.node:
        for name in names_read(node):
            if name not in known:
                raise StateError(
                    f"a {shown(node.op_type)} node reads {shown(name)}, which nothing before it "
                    "makes"
                )
        for name in filter(None, node.output):
            if name in known:
                raise StateError(f"the tensor {shown(name)} has two sources; it must have one")
            known.add(name)
    for output in graph.output:
        if output.name not in known:
            raise StateError(f"nothing makes the output {shown(output.name)}")


def _check_self_contained(graph: onnx.GraphProto, nested: bool = False) -> None:
    tensors, sparse = list(graph.initializer), list(graph.sparse_initializer)
    for node in graph.node:
        if nested and node.domain == DOMAIN:
            raise StateError("a layer is inside a subgraph; layers must be in the main graph")
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.tensors]
            sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        for inner in subgraphs(node):
            _check_self_contained(inner, nested=True)
    if any(each.ByteSize() for each in sparse):
        raise StateError("the graph holds a sparse tensor; a network's constants must be dense")
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise StateError(
                f"the tensor {shown(tensor.name)} is external data; a network holds all of its own"
            )


def tensor_spec(value: onnx.ValueInfoProto, side: str) -> TensorSpec:
    tensor = value.type.tensor_type
    if not isinstance(value.name, str) or not value.name:
        raise StateError(f"an {side} is named {shown(value.name)}; its name must be UTF-8 text")
    if tensor.elem_type not in ELEMENT_TYPES:
        allowed = ", ".join(map(str, ELEMENT_TYPES.values()))
        raise StateError(f"the {side} {shown(value.name)} must be a tensor of one of {allowed}")
    axes = tensor.shape.dim
    # Some exporters write a free dimension as -1.
    fixed = (axis.HasField("dim_value") and axis.dim_value >= 0 for axis in axes)
    shape = tuple(axis.dim_value if it else None for axis, it in zip(axes, fixed, strict=True))
    names = tuple(None if x.dim_param in ("", "?") else str(x.dim_param) for x in axes)
    ranked = tensor.HasField("shape")
    return TensorSpec(value.name, ELEMENT_TYPES[tensor.elem_type], shape if ranked else None, names)


def _use(node: onnx.NodeProto, layers: Mapping[str, LayerState]) -> LayerUse:
    ends = [*node.input, *node.output]
    if node.op_type != LAYER_OPERATOR or len(node.input) != 1 or len(ends) != 2 or not all(ends):
        raise StateError(
            f"the {DOMAIN} node {shown(node.op_type)} must be a {LAYER_OPERATOR} with one input "
            "and one output"
        )
    try:
        parameters = dict(map(_attribute, node.attribute))
        layer = parameters.pop("layer", None)
        if layer not in layers:
            raise StateError(f"layer is {shown(layer)}; it must name one of the network's layers")
        given = parameters.pop("input_datatype", "FP32")
        datatype = values.choice(given, "input_datatype", _INPUT_DATATYPES, StateError)
        for name in parameters:
            values.choice(name, "an attribute", _NODE_PARAMETERS, StateError)
        use = LayerUse(layer, node.input[0], node.output[0], datatype, parameters)
        use.call(layers[layer])
    except Sparse8Error as error:
        raise StateError(f"in the node that makes {shown(node.output[0])}, {error}") from None
    return use


def _attribute(attribute: onnx.AttributeProto) -> tuple[str, Any]:
    if attribute.type not in _ATTRIBUTE_TYPES or attribute.ref_attr_name:
        raise StateError(f"the attribute {shown(attribute.name)} must be one number or string")
    value = helper.get_attribute_value(attribute)
    return attribute.name, value.decode(errors="replace") if isinstance(value, bytes) else value
