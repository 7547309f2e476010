"""A classifier reads one token of its last block, so most of that block need see no other."""

from dataclasses import replace

from onnx import NodeProto, TensorProto, helper, numpy_helper

from sparse8.compression.float_graph.graph import FloatGraph, with_nodes
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.nodes import Node
from sparse8.spec.network import DOMAIN

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Tanh", "Relu", "Identity"}


def narrowed(graph: FloatGraph) -> FloatGraph:
    """Moves each pick of a first or last token up, past the nodes that treat tokens apart."""
    flow = graph.flow
    nodes = {node.output[0]: [node] for node in graph.model.graph.node}
    picks = [node for node in flow.nodes if _picks_a_token(flow, node)]
    for pick in picks:
        region = _region(flow, pick)
        if any(node.proto.domain == DOMAIN for node in region):
            inside = {node.writes[0] for node in region}
            picked: set[str] = set()
            for name in (node.writes[0] for node in region):
                nodes[name] = _on_one_token(flow, nodes[name][0], pick, inside, picked)
            source = f"{pick.inputs[0]}:{pick.writes[0]}"
            nodes[pick.writes[0]] = [helper.make_node("Identity", [source], pick.writes)]
    if all(nodes[pick.writes[0]][0].op_type == "Gather" for pick in picks):
        return graph
    return replace(
        graph, model=with_nodes(graph.model, [n for each in nodes.values() for n in each])
    )


def _rank(flow: Dataflow, name: str) -> int:
    return len(flow.inferred[name].shape)


def _picks_a_token(flow: Dataflow, node: Node) -> bool:
    """These two indices exist even along an axis that is broadcast."""
    if node.operator != "Gather" or node.attribute("axis", 0) != 1:
        return False
    x, index = node.inputs
    return _rank(flow, x) == 3 and flow.scalar(index) in (0, -1) and not _rank(flow, index)


def _region(flow: Dataflow, pick: Node) -> list[Node]:
    """The nodes whose results reach nothing but the pick, in order."""
    region = [pick]
    for node in reversed(flow.nodes):
        readers = [reader for name in node.writes for reader in flow.readers[name]]
        is_private = readers and all(reader in region for reader in readers)
        if is_private and node.writes[0] not in flow.outputs and _is_by_token(flow, node):
            region.append(node)
    return region[:0:-1]


def _is_by_token(flow: Dataflow, node: Node) -> bool:
    if len(node.proto.output) != 1:
        return False
    if node.operator == "ReduceMean":
        return bool(node.attribute("axes") == [-1] and node.attribute("keepdims", 1))
    is_norm = node.operator == "LayerNormalization" and node.attribute("axis", -1) == -1
    return (is_norm or node.proto.domain == DOMAIN or node.operator in _ELEMENTWISE) and all(
        _rank(flow, name) == 3 or (flow.is_constant(name) and _rank(flow, name) <= 1)
        for name in node.reads
    )


def _on_one_token(
    flow: Dataflow, source: NodeProto, pick: Node, inside: set[str], picked: set[str]
) -> list[NodeProto]:
    node, nodes, suffix = NodeProto(), [], f":{pick.writes[0]}"
    node.CopyFrom(source)
    node.output[0] += suffix
    index = f"index{suffix}"
    if not picked:
        nodes.append(helper.make_node("Constant", [], [index], value=_index(flow, pick)))
    for at, name in enumerate(source.input):
        if name and _rank(flow, name) == 3:
            node.input[at] += suffix
            if name not in inside | picked:
                nodes.append(helper.make_node("Gather", [name, index], [name + suffix], axis=1))
                picked.add(name)
    return [*nodes, node]


def _index(flow: Dataflow, pick: Node) -> TensorProto:
    return numpy_helper.from_array(flow.constants[pick.inputs[1]])
