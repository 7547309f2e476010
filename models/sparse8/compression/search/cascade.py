"""Sends a pruned classifier's or tagger's close calls to the unpruned model.

The labels that pruning changes are mostly those that the pruned model is least sure of. So it can
be pruned much further if it need not answer those. `sparse8.graph.cascade` gives the graph.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparse8.compression.evaluate.agreement import Outputs
from sparse8.compression.evaluate.tasks import Task
from sparse8.compression.result import Cascade, Result
from sparse8.graph import Graph, Node
from sparse8.graph.cascade import LEAST_OPSET, add_choice, margins
from sparse8.graph.proto_traversal import standard_opset
from sparse8.spec.model import ModelState
from sparse8.spec.network import DOMAIN, NetworkState, subgraphs
from sparse8.spec.values import Array

_UNPRUNED = "unpruned."


def can_cascade(state: ModelState, task: Task) -> bool:
    """It takes one output of scores for labels, and samples that run apart."""
    if not isinstance(state, NetworkState) or not state.metadata.padding_mask:
        return False
    output, *others = state.outputs
    shape, model = output.shape or (), state.model
    has_scores = output.dtype == np.float32 and len(shape) in (2, 3) and (shape[-1] or 0) > 1
    is_plain = not any(True for node in model.graph.node for _ in subgraphs(node))
    fits = shape[:-1] == {"classify": (None,), "tag": (None, None)}.get(task.kinds[output.name])
    return has_scores and fits and is_plain and not others and standard_opset(model) >= LEAST_OPSET


def fewest_close_calls(
    pruned: Result, unpruned: Result, sizes: Array, passes: Callable[[Outputs], bool]
) -> Cascade:
    """With the least margin at which the held-out samples, of these sizes, pass."""
    ((name, cheap),), (exact,) = pruned.outputs.items(), unpruned.outputs.values()
    found = np.array([margins(y[None], np.ones(1))[0] for y in cheap])
    ordered = np.sort(np.nan_to_num(found))
    candidates = [-np.inf, *((ordered[:-1] + ordered[1:]) / 2).tolist(), np.inf]

    def passes_at(least: float) -> bool:
        both = zip(cheap, exact, found < least, strict=True)
        return passes({name: [second if is_close else y for y, second, is_close in both]})

    least = candidates[bisect_left(candidates[:-1], True, key=passes_at)]
    are_close = found < least
    work = float(sizes[are_close].sum() / sizes.sum())
    return Cascade(pruned, unpruned, least, float(are_close.mean()), work)


def joined(cascade: Cascade) -> Result:
    """One network that holds both models. They share the constants that are the same."""
    first, second = cascade.pruned.state, cascade.unpruned.state
    if not cascade.share:
        return cascade.pruned
    assert isinstance(first, NetworkState) and isinstance(second, NetworkState)
    assert first.metadata.padding_mask
    graph, other = Graph(first.model), Graph(second.model)
    (output,), own, others = graph.outputs, graph.constants.tensors, other.constants.tensors
    shared = {*graph.inputs, "", *(name for name in own if own[name] == others.get(name))}

    def in_first(name: str) -> str:
        return f"{name}:pruned" if name == output else name

    def in_second(name: str) -> str:
        return name if name in shared else _UNPRUNED + name

    own.update({in_second(name): tensor for name, tensor in others.items()})
    nodes = [_renamed(node, in_first) for node in graph.nodes]
    for node in other.nodes:
        if node.proto.domain == DOMAIN:
            node = node.replace(layer=_UNPRUNED + node.attribute("layer").decode())
        nodes.append(_renamed(node, in_second))
    graph.set_nodes(nodes)
    mask, least = first.metadata.padding_mask, cascade.least_margin
    add_choice(graph, in_first(output), in_second(output), mask, least)
    layers = {**first.layers, **{_UNPRUNED + name: x for name, x in second.layers.items()}}
    state = first.replace(model=graph.to_model(), layers=layers)
    return replace(cascade.pruned, state=state, cascade=cascade)


def _renamed(node: Node, rename: Callable[[str], str]) -> Node:
    proto = node.replace(map(rename, node.inputs)).proto
    proto.output[:] = map(rename, node.outputs)
    proto.name = proto.name and rename(proto.name)
    return Node(proto)
