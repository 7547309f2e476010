"""An ONNX graph, ready to search and to rewrite: its nodes, its constants and its types."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from sparse8.errors import FormatError, shown
from sparse8.graph.constants import Constants
from sparse8.graph.dag import Dag, topological_sort
from sparse8.graph.node import Linear, Node, default_attributes, unfused
from sparse8.graph.proto_traversal import standard_opset
from sparse8.graph.tensor_types import TensorType
from sparse8.spec.network import ELEMENT_TYPES, NetworkState

#: From this version on, an initializer need not be an input too.
_LEAST_IR_VERSION = 4
_MAX_RANK = 32
#: What a Constant may hold in place of a tensor: a value of its type, and that type in NumPy.
_LITERALS = {
    "value_float": ("f", np.float32),
    "value_floats": ("floats", np.float32),
    "value_int": ("i", np.int64),
    "value_ints": ("ints", np.int64),
}
_UNKNOWN = TensorType()


class Graph(Dag[Node]):
    """The nodes are always sorted. Passes change a graph in place, so `copy` one to keep it."""

    def __init__(self, model: ModelProto, constants: Constants | None = None) -> None:
        """It views `model` until `detach`. Constant nodes become constants."""
        source = model.graph
        self.constants = Constants() if constants is None else constants
        tensors = self.constants.tensors
        tensors.update((each.name, each) for each in source.initializer if each.name)
        nodes = []
        for node in topological_sort([Node(proto) for proto in source.node]):
            if clash := next((name for name in node.writes if name in tensors), None):
                raise FormatError(f"the graph makes the tensor {shown(clash)} twice")
            if (tensor := _held_by(node)) is not None:
                tensors[node.writes[0]] = tensor
            else:
                nodes.append(node)
        super().__init__(nodes, (each.name for each in source.output))

        #: The model without its nodes and constants.
        self.header = ModelProto(ir_version=max(model.ir_version, _LEAST_IR_VERSION))
        for part in ("opset_import", "metadata_props", "functions"):
            getattr(self.header, part).extend(getattr(model, part))
        declared = self.header.graph
        declared.name = str(source.name) or "network"
        # Older exporters list the weights among the inputs.
        declared.input.extend(each for each in source.input if each.name not in tensors)
        declared.output.extend(source.output)
        self.inputs = [each.name for each in declared.input]
        self.value_info = list(source.value_info)
        self.opset = standard_opset(model)
        #: Filled in by `passes.infer_types`, or in part by `passes.propagate_dtypes`.
        self.types: dict[str, TensorType] = {}

    @classmethod
    def of_network(cls, state: NetworkState) -> "Graph":
        """A detached graph, in which each layer is a `Linear`."""
        graph, linears = cls(state.model), {}
        for use in state.uses:
            layer, node = state.layers[use.layer], graph.producers[use.output]
            dtype = np.dtype(use.call(layer).output_dtype).name
            linears[node] = [Linear(node.proto, layer.in_features, layer.out_features, dtype)]
        graph.replace_nodes(linears)
        graph.detach()
        return graph

    def copy(self) -> "Graph":
        """It shares the nodes and the arrays, which never change."""
        other = copy(self)
        other.constants, other.types = self.constants.copy(), dict(self.types)
        return other

    def detach(self) -> None:
        """Decode the constants that are used, and let go of the model, so that it can be freed."""
        viewed, self.constants = self.constants, Constants()
        for name in self._used(viewed.stored()):
            if name in viewed.arrays or viewed.tensors[name].data_type in ELEMENT_TYPES:
                self.constants.arrays[name] = np.require(viewed[name], requirements=["C", "A"])
            else:
                self.constants.tensors[name] = deepcopy(viewed.tensors[name])
        self.value_info = []
        self.set_nodes(node.replace() for node in self.nodes)

    def to_model(self) -> ModelProto:
        """A new model, with fused nodes spelled out, and only the constants that are used."""
        model = deepcopy(self.header)
        model.graph.node.extend(node.proto for node in unfused(self.nodes))
        for name in self._used(self.constants.stored()):
            model.graph.initializer.add().CopyFrom(self.constants.to_tensor(name))
        used = set(self._used(each.name for each in self.value_info))
        model.graph.value_info.extend(each for each in self.value_info if each.name in used)
        return model

    def _used(self, names: Iterable[str]) -> list[str]:
        outputs = set(self.outputs)
        return [name for name in names if self.consumers.get(name) or name in outputs]

    @property
    def nbytes(self) -> int:
        protos: list[Any] = [
            self.header,
            *self.constants.tensors.values(),
            *(x.proto for x in self.nodes),
        ]
        arrays = self.constants.arrays.values()
        return sum(each.ByteSize() for each in protos) + sum(each.nbytes for each in arrays)

    def replace_nodes(self, replacements: Mapping[Node, Sequence[Node]]) -> None:
        """Each key gives way to any number of nodes."""
        if replacements:
            nodes = [new for node in self.nodes for new in replacements.get(node, (node,))]
            self.set_nodes(topological_sort(nodes))

    def producer(self, name: str, *operators: str) -> Node | None:
        """The node that makes this tensor, if it is one of these."""
        node = self.producers.get(name)
        return node if node and node.operator in operators else None

    def dtype(self, name: str) -> str:
        return self.types.get(name, _UNKNOWN).dtype

    def shape(self, name: str) -> tuple[int | str | None, ...]:
        return self.types.get(name, _UNKNOWN).shape

    def rank(self, name: str) -> int:
        """0 too if it is unknown."""
        return len(self.shape(name))

    def is_float32(self, name: str) -> bool:
        return self.dtype(name) == "float32"

    def setting(self, node: Node, name: str) -> Any:
        """An attribute, or else its schema's default. `axes` may be a constant input instead."""
        if name != "axes":
            return node.attribute(name, default_attributes(node.operator, self.opset).get(name))
        if not (axes := node.operands(2)[1]):
            return node.attribute("axes", ())
        with suppress(FormatError):
            return tuple(self.constants[axes].ravel()[:_MAX_RANK].tolist())
        return None

    def has_defaults(self, node: Node, but: Iterable[str] = ()) -> bool:
        """Whether each of its other attributes has the value that its schema gives by default."""
        others = {each.name for each in node.proto.attribute}.difference(but)
        defaults = default_attributes(node.operator, self.opset) if others else {}
        return all(name in defaults and node.attribute(name) == defaults[name] for name in others)


def _held_by(node: Node) -> TensorProto | None:
    if node.operator != "Constant" or len(node.outputs) != 1 or not node.writes:
        return None
    for item in node.proto.attribute:
        if item.name in _LITERALS:
            field, dtype = _LITERALS[item.name]
            return numpy_helper.from_array(np.array(getattr(item, field), dtype))
        if item.name == "value":
            tensor: TensorProto = item.t
            return tensor
    return None
