"""Turns a graph into steps. ONNX Runtime gets as few stretches as the graph allows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple, TypeVar

from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.nodes import Node
from sparse8.runtime.network.patterns.attending import find_attention
from sparse8.runtime.network.patterns.normalizing import find_norms
from sparse8.runtime.network.patterns.pointwise import pointwise_ending_at
from sparse8.runtime.network.patterns.shape_arithmetic import find_shape_arithmetic
from sparse8.runtime.network.steps.fused import AddNorm, Attention, Elementwise
from sparse8.runtime.network.steps.layers import Layers
from sparse8.runtime.network.steps.parts import Parts, picker_of
from sparse8.runtime.network.steps.shapes import Formula, Reshape, ShapeArithmetic, Transpose
from sparse8.runtime.network.steps.step import Step
from sparse8.runtime.network.steps.stretch import Stretch
from sparse8.spec.network import NetworkState

#: A step of ours, or a node that is left to ONNX Runtime.
Work = Step | Node
Item = TypeVar("Item", bound=Work)


def steps_of(flow: Dataflow, state: NetworkState, packed: Mapping[str, SparseLinear]) -> list[Step]:
    work = _with_kernels(flow, state, packed)
    work = _with_bridges(flow, needed(work, flow.outputs), [spec.name for spec in state.inputs])
    work = _with_shape_arithmetic(flow, work)
    return _with_stretches(flow, needed(work, flow.outputs))


def needed(work: Sequence[Item], outputs: Sequence[str]) -> list[Item]:
    """What these outputs depend on."""
    wanted, kept = set(outputs), []
    for item in reversed(work):
        if not wanted.isdisjoint(item.writes):
            wanted.update(item.reads)
            kept.append(item)
    return kept[::-1]


def _with_kernels(
    flow: Dataflow, state: NetworkState, packed: Mapping[str, SparseLinear]
) -> list[Work]:
    work: dict[Node, Work | None] = {node: node for node in flow.nodes}

    def replace(nodes: Sequence[Node], place: Node, step: Step) -> None:
        if all(work[node] is node for node in nodes):
            work.update(dict.fromkeys(nodes))
            work[place] = step

    by_input = defaultdict(list)
    for use in state.uses:
        by_input[use.input].append(use)
    for uses in by_input.values():
        nodes = [flow.makers[use.output] for use in uses]
        replace(nodes, nodes[0], Layers(uses, state, packed))
    for attention in find_attention(flow):
        replace(attention.nodes, attention.nodes[-1], Attention(flow, attention))
    for norm in find_norms(flow):
        replace(norm.nodes, norm.nodes[0], AddNorm(flow, norm))
    return [item for item in work.values() if item]


class _Bridge(NamedTuple):
    """A step that is worth having only where it spares a trip to ONNX Runtime."""

    source: str
    build: Callable[[], Step]


def _with_bridges(flow: Dataflow, work: list[Work], inputs: Iterable[str]) -> list[Work]:
    """Takes the reshapes that lead to our steps, and other light nodes that lie between them."""
    free = {item for item in work if isinstance(item, Node)}
    from_ours = set(inputs)
    bridges: dict[Work, _Bridge] = {}
    for item in work:
        if isinstance(item, Step):
            from_ours.update(item.writes)
        elif bridge := _bridge(flow, item, free):
            if bridge.source in from_ours:
                from_ours.update(item.writes)
            if bridge.source in from_ours or item.operator == "Reshape":
                bridges[item] = bridge

    to_ours = from_ours.intersection(flow.outputs)
    taken = []
    for item in reversed(work):
        if item in bridges and not to_ours.isdisjoint(item.writes):
            to_ours.add(bridges[item].source)
            item = bridges[item].build()
        elif isinstance(item, Step):
            to_ours.update(item.reads)
        taken.append(item)
    return taken[::-1]


def _bridge(flow: Dataflow, node: Node, free: Set[Node]) -> _Bridge | None:
    if node.operator == "Reshape" and len(node.inputs) == 2:
        return _Bridge(node.inputs[0], partial(Reshape, node))
    if node.operator == "Transpose":
        return _Bridge(node.inputs[0], partial(Transpose, node))
    if pick := picker_of(flow, node):
        return _Bridge(node.inputs[0], partial(Parts, flow, node, pick))
    match = pointwise_ending_at(flow, node, free)
    return _Bridge(match.input, partial(Elementwise, flow, match)) if match else None


def _with_shape_arithmetic(flow: Dataflow, work: list[Work]) -> list[Work]:
    """Takes the shape arithmetic that our steps read, which would otherwise cut them apart."""
    found = find_shape_arithmetic(flow)
    wanted = {name for item in work if isinstance(item, Step) for name in item.reads}
    formulas: dict[bytes, Formula] = {}
    taken = []
    for item in work:
        if isinstance(item, Node) and item.writes[0] in wanted and item.writes[0] in found:
            nodes = sorted(found[item.writes[0]], key=lambda node: node.position)
            item = ShapeArithmetic(flow, nodes, formulas)
        taken.append(item)
    return taken


def _with_stretches(flow: Dataflow, work: list[Work]) -> list[Step]:
    """Even turns are ours, and odd ones ONNX Runtime's.

    Our steps run as early as they can. Its nodes run as late as they can, beside their readers.
    """
    turns: dict[Work, int] = {}
    made_in: dict[str, int] = {}
    for item in work:
        turn = max((made_in.get(name, 0) for name in item.reads), default=0)
        turns[item] = turn + (turn % 2 != isinstance(item, Node))
        made_in.update(dict.fromkeys(item.writes, turns[item]))

    end = (max(turns.values(), default=0) | 1) + 1
    read_in = defaultdict(set, {name: {end} for name in flow.outputs})
    for item in reversed(work):
        if isinstance(item, Node):
            turn = min(min(read_in[name], default=end) for name in item.writes)
            turns[item] = turn - (turn % 2 == 0)
        for name in item.reads:
            read_in[name].add(turns[item])

    by_turn = defaultdict(list)
    for item in work:
        by_turn[turns[item]].append(item)
    steps: list[Step] = []
    for turn, items in sorted(by_turn.items()):
        steps += [item for item in items if isinstance(item, Step)]
        if nodes := [item for item in items if isinstance(item, Node)]:
            writes = [name for node in nodes for name in node.writes if read_in[name] - {turn}]
            steps.append(Stretch(flow, nodes, writes))
    return steps
