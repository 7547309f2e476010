"""A network's graph, ready to search and to cut: its nodes, its constants and its types."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from sparse8.errors import StateError, TensorError, shown
from sparse8.runtime.network.limits import Allowance
from sparse8.runtime.network.sessions import Session
from sparse8.spec.network import DOMAIN, ELEMENT_TYPES, NetworkState, names_read, subgraphs
from sparse8.spec.values import Array

#: From this many elements, a constant is given to ONNX Runtime beside the model, not inside it.
_LARGE = 1024
#: Weights stay 8-bit, for ONNX Runtime to fuse with their readers. The rest are not functions.
_NEVER_FOLDED = re.compile("DequantizeLinear|Random|Multinomial|Bernoulli|Dropout")


class Node:
    def __init__(self, proto: onnx.NodeProto, position: int) -> None:
        self.proto, self.position = proto, position
        #: Operators of other domains have a prefix, so that no pattern takes them for ONNX's own.
        standard = proto.domain in ("", "ai.onnx")
        self.operator = str(proto.op_type) if standard else f"{proto.domain}.{proto.op_type}"
        self.inputs: list[str] = list(proto.input)
        self.reads = names_read(proto)
        self.writes = [name for name in proto.output if name]

    @property
    def is_plain(self) -> bool:
        """Whether it is a standard operator that may run once for several uses."""
        special = "." in self.operator or _NEVER_FOLDED.match(self.operator)
        return not special and not any(subgraphs(self.proto))

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (each for each in self.proto.attribute if each.name == name)
        return next(map(helper.get_attribute_value, found), default)


class Inferred(NamedTuple):
    """What ONNX Runtime knows of a tensor before any call."""

    #: Such as "tensor(float)".
    type: str
    #: Sizes, names of dimensions, or None. Empty for a scalar, and if the rank is unknown.
    shape: Sequence[int | str | None]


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
        self.nodes = [Node(proto, at) for at, proto in enumerate(self._model.graph.node)]
        versions = (each.version for each in self._model.opset_import if each.domain == "")
        self.opset: int = next(versions, 0)

        self.inferred = self._infer(state)
        self._check_types(state)
        self._fold_constants()
        self._merge_twins()
        self.makers = {name: node for node in self.nodes for name in node.writes}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                self.readers[name].append(node)

    def _without_constants(self, source: onnx.ModelProto) -> onnx.ModelProto:
        graph = source.graph
        nodes, tensors = [], [(tensor.name, tensor) for tensor in graph.initializer]
        for node in graph.node:
            plain = [(each.name, each.t.data_type in ELEMENT_TYPES) for each in node.attribute]
            if (node.op_type, node.domain, len(node.output)) == ("Constant", "", 1) and plain == [
                ("value", True)
            ]:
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
        declared = [_declared(name, self.inferred[name]) for name in inputs]
        model, external = self.model_of([node.proto for node in nodes], declared, outputs)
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

    def _infer(self, state: NetworkState) -> dict[str, Inferred]:
        """Has ONNX Runtime check the whole graph, with standard operators in our layers' place."""
        inferred = {name: _describe(array) for name, array in self.constants.items()}
        for spec in state.inputs:
            axes = enumerate(spec.shape or ())
            shape = [spec.dimension(axis) if size is None else size for axis, size in axes]
            inferred[spec.name] = Inferred(_type_name(spec.dtype), shape)
        names = [*(spec.name for spec in state.inputs), *filter(self.is_large, self.constants)]
        inputs = [_declared(name, inferred[name], named=True) for name in names]

        nodes, uses = [], iter(state.uses)
        for node in self.nodes:
            if node.proto.domain != DOMAIN:
                nodes.append(node.proto)
                continue
            use = next(uses)
            layer = state.layers[use.layer]
            real, weight, product = (f"{DOMAIN}:{part}:{use.output}" for part in "xwy")
            matrix = layer.in_features, layer.out_features
            inputs.append(helper.make_tensor_value_info(weight, TensorProto.FLOAT, matrix))
            element = helper.np_dtype_to_tensor_dtype(np.dtype(use.call(layer).output_dtype))
            nodes += [
                helper.make_node("Cast", [use.input], [real], to=TensorProto.FLOAT),
                helper.make_node("MatMul", [real, weight], [product], f"{DOMAIN}:{product}"),
                helper.make_node("Cast", [product], [use.output], to=element),
            ]
        made = [name for node in self.nodes for name in node.writes]
        session = Session(*self.model_of(nodes, inputs, made), math.inf, optimize=False)
        return inferred | {each.name: Inferred(each.type, each.shape) for each in session.outputs}

    def _check_types(self, state: NetworkState) -> None:
        wanted: list[tuple[str, Any]] = [
            (use.input, use.call(state.layers[use.layer]).input_dtype) for use in state.uses
        ]
        for name, dtype in (*wanted, *((spec.name, spec.dtype) for spec in state.outputs)):
            found = (
                self.inferred[name].type if name in self.inferred else "constant of another type"
            )
            if found != _type_name(np.dtype(dtype)):
                raise StateError(
                    f"{shown(name)} is a {found}, but the graph takes it for {np.dtype(dtype)}"
                )

    def _fold_constants(self) -> None:
        """Runs, once, the nodes that depend on no input."""
        plain_types = set(map(_type_name, ELEMENT_TYPES.values()))
        known, folded, others = set(self.constants), [], []
        for node in self.nodes:
            if (
                known.issuperset(node.reads)
                and node.is_plain
                and all(self.inferred[name].type in plain_types for name in node.writes)
            ):
                known.update(node.writes)
                folded.append(node)
            else:
                others.append(node)
        read = {*self.outputs, *(name for node in others for name in node.reads)}
        if wanted := [name for node in folded for name in node.writes if name in read]:
            try:
                arrays = self.session(folded, (), wanted).run({}, Allowance(self.max_bytes))
            except TensorError as error:
                raise StateError(f"the graph's constants cannot be computed: {error}") from None
            self.constants.update(zip(wanted, arrays, strict=True))
        self.nodes = others

    def _merge_twins(self) -> None:
        """Keeps one of the nodes that compute the same, as each block's copy of a mask does."""
        pinned = {name for node in self.nodes if not node.is_plain for name in node.reads}
        pinned.update(self.outputs)
        twins: dict[str, str] = {}
        first: dict[Any, Any] = {}
        for name, array in self.constants.items():
            if not self.is_large(name):
                twins[name] = first.setdefault((array.dtype, array.shape, array.tobytes()), name)
        kept = []
        for node in self.nodes:
            if node.is_plain:
                proto = onnx.NodeProto()
                proto.CopyFrom(node.proto)
                proto.input[:] = [twins.get(name, name) for name in node.inputs]
                node = Node(proto, node.position)
                attributes = (each.SerializeToString() for each in proto.attribute)
                key = node.operator, *proto.input, *map(bool, proto.output), *attributes
                twin = first.setdefault(key, node)
                if twin is not node and pinned.isdisjoint(node.writes):
                    twins.update(zip(node.writes, twin.writes, strict=True))
                    continue
            kept.append(node)
        self.nodes = kept


def _array(name: str, tensor: TensorProto) -> Array:
    try:
        array = np.require(numpy_helper.to_array(tensor), requirements=["C", "A"])
        if array.shape != tuple(tensor.dims):
            raise ValueError(f"its shape is {list(tensor.dims)}")
    except (ValueError, TypeError) as error:
        raise StateError(f"the constant {shown(name)} is damaged: {error}") from None
    return array


def _type_name(dtype: np.dtype[Any]) -> str:
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({TensorProto.DataType.Name(element).lower()})"


def _describe(array: Array) -> Inferred:
    return Inferred(_type_name(array.dtype), array.shape)


def _declared(name: str, inferred: Inferred, named: bool = False) -> onnx.ValueInfoProto:
    parts = re.fullmatch(r"(seq\()?tensor\((\w+)\)\)?", inferred.type)
    if not parts:
        raise StateError(f"{shown(name)} is a {inferred.type}, which cannot pass around a layer")
    element = TensorProto.DataType.Value(parts[2].upper())
    if parts[1]:
        return helper.make_tensor_sequence_value_info(name, element, None)
    shape = [size if named or isinstance(size, int) else None for size in inferred.shape]
    return helper.make_tensor_value_info(name, element, shape or None)


def _placeholder(name: str, array: Array) -> TensorProto:
    tensor = TensorProto(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor.external_data.add(key="location", value="memory")
    return tensor
