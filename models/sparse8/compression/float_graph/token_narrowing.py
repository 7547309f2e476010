"""A classifier reads one token of its last block, so most of that block need see no other."""

from dataclasses import replace

from sparse8.compression.float_graph.graph import FloatGraph
from sparse8.graph import FusedNode, Graph, Linear, Node, passes
from sparse8.graph.fusions import LayerNorm, fuse_activations, fuse_layer_norms
from sparse8.graph.node import unfused

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Tanh", "Cast", "Identity"}


def narrow_to_pooled_tokens(source: FloatGraph) -> FloatGraph:
    """Moves each pick of a first or last token up, past the nodes that treat tokens apart."""
    fused = source.graph.copy()
    fuse_layer_norms(fused)
    fuse_activations(fused)
    replacements: dict[Node, list[Node]] = {}
    for pick in fused.nodes:
        region = unfused(_region(fused, pick)) if _picks_a_token(fused, pick) else []
        if any(isinstance(node, Linear) for node in region):
            replacements |= _on_one_token(fused, region, pick)
    if not replacements:
        return source
    graph = source.graph.copy()
    graph.replace_nodes(replacements)
    passes.simplify(graph)
    return replace(source, graph=graph)


def _picks_a_token(graph: Graph, node: Node) -> bool:
    """These two indices exist even along an axis that is broadcast."""
    if node.operator != "Gather" or node.attribute("axis", 0) != 1:
        return False
    x, index = node.inputs
    return graph.rank(x) == 3 and graph.constants.scalar(index) in (0, -1) and not graph.rank(index)


def _region(graph: Graph, pick: Node) -> list[Node]:
    """The nodes whose results reach nothing but the pick, in order."""
    region = [pick]
    for node in reversed(graph.nodes[: graph.position[pick]]):
        if _is_by_token(graph, node) and graph.is_private(node.writes[0], region):
            region.append(node)
    return region[:0:-1]


def _is_by_token(graph: Graph, node: Node) -> bool:
    if isinstance(node, FusedNode):
        is_by_token = not isinstance(node.fusion, LayerNorm) or node.fusion.axis == -1
    else:
        is_by_token = isinstance(node, Linear) or node.operator in _ELEMENTWISE
    ranks = ((graph.rank(name), name in graph.constants) for name in node.reads)
    fits = all(rank == 3 or (is_constant and rank <= 1) for rank, is_constant in ranks)
    return is_by_token and fits and graph.rank(node.writes[0]) == 3


def _on_one_token(graph: Graph, region: list[Node], pick: Node) -> dict[Node, list[Node]]:
    """The region keeps its tensors' names, and what enters it is picked first."""
    (source, index), (picked,) = pick.inputs, pick.writes
    inside = {node.writes[0] for node in region}
    entering = {
        name: f"{name}:{picked}"
        for node in region
        for name in node.reads
        if name not in inside and graph.rank(name) == 3
    }
    picks = [Node.new("Gather", [name, index], new, axis=1) for name, new in entering.items()]
    narrowed = {x: [x.replace(entering.get(name, name) for name in x.inputs)] for x in region}
    return narrowed | {pick: [*picks, Node.new("Identity", [source], picked)]}
