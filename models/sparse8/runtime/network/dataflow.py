"""A network's graph, ready to search and to cut: its nodes, its constants and its types."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from sparse8.errors import StateError, shown
from sparse8.runtime.network.nodes import STANDARD, Inferred, Node, declared
from sparse8.runtime.network.sessions import Session
from sparse8.spec.network import DOMAIN, ELEMENT_TYPES, NetworkState, names_read
from sparse8.spec.values import Array

#: From this many elements, a constant is given to ONNX Runtime beside the model, not inside it.
_LARGE = 1024


class Dataflow:
    """Owns the only copy of each constant, so that the state that it came from can be freed."""

    def __init__(self, state: NetworkState, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.constants: dict[str, Array] = {}
        self._model = self._without_constants(state.model)
        self._stored = list(self.constants)
        #: Constants of types that NumPy lacks.
        self._exotic = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self.outputs = [spec.name for spec in state.outputs]
        versions = (each.version for each in self._model.opset_import if each.domain in STANDARD)
        self.opset: int = next(versions, 0)
        #: `survey` fills this in.
        self.inferred: dict[str, Inferred] = {}
        self.set_nodes([Node(proto, at) for at, proto in enumerate(self._model.graph.node)])

    def set_nodes(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.makers = {name: node for node in self.nodes for name in node.writes}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                self.readers[name].append(node)

    def _without_constants(self, source: onnx.ModelProto) -> onnx.ModelProto:
        graph = source.graph
        nodes, tensors = [], [(tensor.name, tensor) for tensor in graph.initializer]
        for node in graph.node:
            if _is_plain_constant(node):
                tensors.append((node.output[0], node.attribute[0].t))
            else:
                nodes.append(node)
        for name, tensor in tensors:
            if tensor.data_type in ELEMENT_TYPES:
                self.constants[name] = _array(name, tensor)
        names = {name for name, _ in tensors}
        return onnx.ModelProto(
            ir_version=max(source.ir_version, 4),  # before 4, constants had to be inputs too
            opset_import=[each for each in source.opset_import if each.domain != DOMAIN],
            functions=source.functions,
            metadata_props=source.metadata_props,
            graph=helper.make_graph(
                nodes,
                "network",
                [each for each in graph.input if each.name not in names],
                graph.output,
                [tensor for name, tensor in tensors if name not in self.constants],
            ),
        )

    def to_model(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for name in self._stored:
            model.graph.initializer.append(numpy_helper.from_array(self.constants[name], name))
        return model

    @property
    def nbytes(self) -> int:
        return int(self._model.ByteSize()) + sum(array.nbytes for array in self.constants.values())

    def is_large(self, name: str) -> bool:
        return name in self.constants and self.constants[name].size >= _LARGE

    def is_float(self, name: str) -> bool:
        return self.inferred[name].type == "tensor(float)"

    def is_constant(self, name: str) -> bool:
        return name in self.constants or name in self._exotic

    def scalar(self, name: str) -> float | None:
        """The value of a constant that has one element and at most one dimension."""
        array = self.constants.get(name)
        return None if array is None or array.shape not in ((), (1,)) else array.item()

    def vector(self, name: str) -> Array | None:
        """The value of a float32 constant that has one dimension, and more than one element."""
        array = self.constants.get(name)
        fits = array is not None and array.ndim == 1 and array.size > 1
        return array if fits and self.is_float(name) else None

    def made_by(self, name: str, *operators: str) -> Node | None:
        node = self.makers.get(name)
        return node if node and node.operator in operators else None

    def only_reader(self, name: str, *operators: str) -> Node | None:
        readers = self.readers[name]
        alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if alone and readers[0].operator in operators else None

    def session(
        self,
        nodes: Sequence[Node],
        inputs: Collection[str],
        outputs: Iterable[str],
        threads: int = 1,
    ) -> Session:
        """Part of the graph on ONNX Runtime. Constants that are not in `inputs` are built in."""
        given = [declared(name, self.inferred[name]) for name in inputs]
        model, external = self.model_of([node.proto for node in nodes], given, outputs)
        return Session(model, external, self.max_bytes, threads)

    def model_of(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Iterable[str],
    ) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """A model of these nodes, and the values of its external initializers."""
        given = {each.name for each in inputs}
        tensors, external = [], {}
        for name in dict.fromkeys(name for node in nodes for name in names_read(node)):
            if name in given or not self.is_constant(name):
                continue
            if name in self._exotic:
                tensors.append(self._exotic[name])
            elif self.is_large(name):
                external[name] = self.constants[name]
                tensors.append(_placeholder(name, self.constants[name]))
            else:
                tensors.append(numpy_helper.from_array(self.constants[name], name))
        untyped = [onnx.ValueInfoProto(name=name) for name in outputs]
        model = onnx.ModelProto(
            ir_version=min(self._model.ir_version, onnx.IR_VERSION_2024_3_25),
            opset_import=self._model.opset_import,
            functions=self._model.functions,
            graph=helper.make_graph(nodes, "part", inputs, untyped, tensors),
        )
        return model, external


def _is_plain_constant(node: onnx.NodeProto) -> bool:
    attributes = [(each.name, each.t.data_type in ELEMENT_TYPES) for each in node.attribute]
    form = node.op_type, node.domain, len(node.output), attributes
    return form == ("Constant", "", 1, [("value", True)]) and bool(node.output[0])


def _array(name: str, tensor: TensorProto) -> Array:
    try:
        array = np.require(numpy_helper.to_array(tensor), requirements=["C", "A"])
        if array.shape != tuple(tensor.dims):
            raise ValueError(f"its shape is {list(tensor.dims)}")
    except (ValueError, TypeError) as error:
        raise StateError(f"the constant {shown(name)} is damaged: {error}") from None
    return array


def _placeholder(name: str, array: Array) -> TensorProto:
    tensor = TensorProto(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor.external_data.add(key="location", value="memory")
    return tensor
