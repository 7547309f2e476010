"""Some of a graph's nodes as a model of their own, and as a session of ONNX Runtime."""

import math
from collections.abc import Collection, Iterable, Sequence

import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from sparse8.graph.graph import Graph
from sparse8.graph.node import Node, unfused
from sparse8.onnx_runtime import Session
from sparse8.spec.network import DOMAIN
from sparse8.spec.values import Array


def subgraph_session(
    graph: Graph,
    nodes: Sequence[Node],
    inputs: Collection[str],
    outputs: Iterable[str],
    max_bytes: float = math.inf,
    threads: int = 1,
) -> Session:
    """Constants that are not in `inputs` are built in."""
    declared = [graph.types[name].value_info(name) for name in inputs]
    return Session(*subgraph_model(graph, nodes, declared, outputs), max_bytes, threads)


def subgraph_model(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[ValueInfoProto], outputs: Iterable[str]
) -> tuple[ModelProto, dict[str, Array]]:
    """The model, and the values of its external initializers."""
    constants, given = graph.constants, {each.name for each in inputs}
    tensors, external = [], {}
    for name in dict.fromkeys(name for node in nodes for name in node.reads):
        if name in given or name not in constants:
            continue
        if constants.is_large(name):
            external[name] = constants[name]
            tensors.append(_placeholder(name, constants[name]))
        else:
            tensors.append(constants.to_tensor(name))
    protos = [node.proto for node in unfused(nodes)]
    untyped = [ValueInfoProto(name=name) for name in outputs]
    model = ModelProto(
        ir_version=min(graph.header.ir_version, onnx.IR_VERSION_2024_3_25),
        opset_import=[each for each in graph.header.opset_import if each.domain != DOMAIN],
        functions=graph.header.functions,
        graph=helper.make_graph(protos, "part", inputs, untyped, tensors),
    )
    return model, external


def _placeholder(name: str, array: Array) -> TensorProto:
    tensor = TensorProto(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor.external_data.add(key="location", value="memory")
    return tensor
