"""Turns a graph's nodes into steps. ONNX Runtime gets as few subgraphs as the graph allows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from sparse8.graph import FusedNode, Graph, Linear, Node, fusions
from sparse8.graph.analysis.shape_arithmetic import find_shape_arithmetic
from sparse8.graph.dag import needed_for
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.network.steps.attention import AttentionStep
from sparse8.runtime.network.steps.elementwise import ElementwiseStep
from sparse8.runtime.network.steps.layer_norm import LayerNormStep
from sparse8.runtime.network.steps.linear import LinearStep
from sparse8.runtime.network.steps.onnx_runtime import OnnxRuntimeSubgraph
from sparse8.runtime.network.steps.shape_arithmetic import ShapeArithmeticStep, ShapeFunction
from sparse8.runtime.network.steps.step import Step
from sparse8.runtime.network.steps.views import view_step
from sparse8.spec.network import NetworkState

#: A step of ours, or a node that is left to ONNX Runtime.
Work = Step | Node


class FusedOperator(NamedTuple):
    #: They leave its nodes in the graph.
    passes: Sequence[Callable[[Graph], None]]
    step: Callable[[Graph, FusedNode[Any]], Step]
    #: Whether its step is worth having only where it spares a trip to ONNX Runtime.
    is_light: bool = False


#: An earlier row has the first choice of the nodes.
FUSED_OPERATORS: dict[type, FusedOperator] = {
    fusions.Attention: FusedOperator([fusions.fuse_attention], AttentionStep),
    fusions.LayerNorm: FusedOperator(
        [fusions.fuse_layer_norms, fusions.fuse_skip_layer_norms], LayerNormStep
    ),
    fusions.Elementwise: FusedOperator(
        [fusions.fuse_activations, fusions.fuse_elementwise], ElementwiseStep, is_light=True
    ),
}


def fuse_operators(graph: Graph) -> None:
    for row in FUSED_OPERATORS.values():
        for fuse in row.passes:
            fuse(graph)


def lower(
    graph: Graph, state: NetworkState, packed: Mapping[str, SparseLinear], max_bytes: float
) -> list[Step]:
    work = _with_kernels(graph, state, packed)
    work = _with_light_steps(graph, work)
    work = _with_shape_arithmetic(graph, work, max_bytes)
    return _with_subgraphs(graph, needed_for(graph.outputs, work))


def _fused_step(graph: Graph, node: Node, is_light: bool) -> Callable[[], Step] | None:
    if isinstance(node, FusedNode) and (row := FUSED_OPERATORS.get(type(node.fusion))):
        return partial(row.step, graph, node) if row.is_light == is_light else None
    return None


def _with_kernels(
    graph: Graph, state: NetworkState, packed: Mapping[str, SparseLinear]
) -> list[Work]:
    uses = {use.output: use for use in state.uses}
    work: list[Work] = []
    for node in graph.nodes:
        if isinstance(node, Linear):
            (x,) = node.inputs
            siblings = [each for each in graph.consumers[x] if isinstance(each, Linear)]
            if node is siblings[0]:
                together = [uses[each.writes[0]] for each in siblings]
                work.append(LinearStep(x, together, state, packed))
        else:
            build = _fused_step(graph, node, is_light=False)
            work.append(build() if build else node)
    return work


def _with_light_steps(graph: Graph, work: list[Work]) -> list[Work]:
    """Takes the reshapes that lead to our steps, and other light nodes that lie between them."""
    from_ours = set(graph.inputs)
    builders: dict[Node, Callable[[], Step]] = {}
    for item in work:
        if isinstance(item, Step):
            from_ours.update(item.writes)
        elif build := view_step(graph, item) or _fused_step(graph, item, is_light=True):
            if item.inputs[0] in from_ours:
                from_ours.update(item.writes)
            if item.inputs[0] in from_ours or item.operator == "Reshape":
                builders[item] = build

    to_ours = from_ours.intersection(graph.outputs)
    taken = []
    for item in reversed(work):
        if isinstance(item, Step):
            to_ours.update(item.reads)
        elif item in builders and not to_ours.isdisjoint(item.writes):
            to_ours.add(item.inputs[0])
            item = builders[item]()
        taken.append(item)
    return taken[::-1]


def _with_shape_arithmetic(graph: Graph, work: list[Work], max_bytes: float) -> list[Work]:
    """Takes the shape arithmetic that our steps read, which would otherwise cut them apart."""
    found = find_shape_arithmetic(graph)
    wanted = {name for item in work if isinstance(item, Step) for name in item.reads}
    functions: dict[bytes, ShapeFunction] = {}
    taken = []
    for item in work:
        if isinstance(item, Node) and item.writes[0] in wanted and item.writes[0] in found:
            nodes = sorted(found[item.writes[0]], key=graph.position.__getitem__)
            item = ShapeArithmeticStep(graph, nodes, functions, max_bytes)
        taken.append(item)
    return taken


def _with_subgraphs(graph: Graph, work: list[Work]) -> list[Step]:
    """Even stages are ours, and odd ones ONNX Runtime's.

    Our steps run as early as they can. Its nodes run as late as they can, beside their readers.
    """
    stages: dict[Work, int] = {}
    made_in: dict[str, int] = {}
    for item in work:
        stage = max((made_in.get(name, 0) for name in item.reads), default=0)
        stages[item] = stage + (stage % 2 != isinstance(item, Node))
        made_in.update(dict.fromkeys(item.writes, stages[item]))

    end = (max(stages.values(), default=0) | 1) + 1
    read_in = defaultdict(set, {name: {end} for name in graph.outputs})
    for item in reversed(work):
        if isinstance(item, Node):
            stage = min(min(read_in[name], default=end) for name in item.writes)
            stages[item] = stage - (stage % 2 == 0)
        for name in item.reads:
            read_in[name].add(stages[item])

    by_stage = defaultdict(list)
    for item in work:
        by_stage[stages[item]].append(item)
    steps: list[Step] = []
    for stage, items in sorted(by_stage.items()):
        steps += [item for item in items if isinstance(item, Step)]
        if nodes := [item for item in items if isinstance(item, Node)]:
            writes = [name for node in nodes for name in node.writes if read_in[name] - {stage}]
            steps.append(OnnxRuntimeSubgraph(graph, nodes, writes))
    return steps
