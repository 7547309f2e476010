"""Walks over ONNX's protobuf messages, into subgraphs and functions."""

from collections.abc import Iterable, Iterator

from onnx import ModelProto, NodeProto, TensorProto

from sparse8.spec.network import DOMAIN, subgraphs

STANDARD_DOMAINS = ("", "ai.onnx")


def standard_opset(model: ModelProto) -> int:
    versions = (each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS)
    return max(versions, default=0)


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def every_node(model: ModelProto) -> Iterator[NodeProto]:
    for body in (model.graph, *model.functions):
        yield from nested(body.node)


def every_tensor(model: ModelProto) -> Iterator[TensorProto]:
    """Initializers and attributes, dense or sparse, wherever they are."""
    attributes = [item for node in every_node(model) for item in node.attribute]
    attributes += [item for function in model.functions for item in function.attribute_proto]
    graphs = [model.graph, *(graph for node in every_node(model) for graph in subgraphs(node))]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for item in attributes:
        yield from (item.t, *item.tensors)
        sparse += (item.sparse_tensor, *item.sparse_tensors)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def names_in(model: ModelProto) -> set[str]:
    """Of tensors and of nodes, at any depth."""
    nodes = list(every_node(model))
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    names = {item.name for graph in graphs for item in (*graph.input, *graph.initializer)}
    names.update(node.name for node in nodes if node.domain != DOMAIN)
    return names | {name for node in nodes for name in node.output}


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, or a longer one if that is taken. It is added to `taken`."""
    while name in taken:
        name += f"_{len(taken)}"
    taken.add(name)
    return name
