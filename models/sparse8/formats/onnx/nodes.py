"""Small questions about ONNX nodes and graphs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto

from sparse8.errors import FormatError, shown
from sparse8.spec.network import DOMAIN, names_read, subgraphs

STANDARD_DOMAINS = ("", "ai.onnx")
MICROSOFT_DOMAIN = "com.microsoft"


def kind(node: NodeProto) -> str:
    """The operator's name, if its domain is one whose meanings we know."""
    return node.op_type if node.domain in (*STANDARD_DOMAINS, MICROSOFT_DOMAIN) else ""


def label(node: NodeProto) -> str:
    return f"the operator {shown(node.op_type)} (node {shown(node.name)})"


def operands(node: NodeProto, count: int) -> list[str]:
    """The first `count` inputs; an absent one is empty."""
    return [*node.input[:count], *[""] * count][:count]


def attribute(node: NodeProto, name: str, field: str, default: Any) -> Any:
    return next((getattr(item, field) for item in node.attribute if item.name == name), default)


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


def _makers(nodes: Iterable[NodeProto]) -> dict[str, int]:
    """The position of the node that makes each tensor."""
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers:
                raise FormatError(f"the graph makes the tensor {shown(name)} twice")
            makers[name] = position
    return makers


def in_running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Each node after those that it reads. Nodes that are so already keep their order."""
    makers = _makers(nodes)
    ordered: dict[int, NodeProto] = {}
    entered = set()
    pending = [(position, False) for position in reversed(range(len(nodes)))]
    while pending:
        position, is_ready = pending.pop()
        if is_ready:
            ordered[position] = nodes[position]
        elif position not in ordered:
            if position in entered:
                raise FormatError(f"the graph has a cycle through {label(nodes[position])}")
            entered.add(position)
            pending.append((position, True))
            read = names_read(nodes[position])
            pending += [(makers[name], False) for name in read if name in makers]
    return list(ordered.values())


def needed_for(outputs: Iterable[str], nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Those of these ordered nodes that the outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(names_read(node))
    return kept[::-1]
