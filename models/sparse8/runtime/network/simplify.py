"""Removes the work that needn't be done at each call, or twice in one."""

from typing import Any

import onnx

from sparse8.errors import StateError, TensorError
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.limits import Allowance
from sparse8.runtime.network.nodes import Node, type_name
from sparse8.spec.network import ELEMENT_TYPES


def fold_constants(flow: Dataflow) -> None:
    """Runs, once, the nodes that depend on no input."""
    plain_types = set(map(type_name, ELEMENT_TYPES.values()))
    known, folded, others = set(flow.constants), [], []
    for node in flow.nodes:
        if (
            known.issuperset(node.reads)
            and node.is_plain
            and all(flow.inferred[name].type in plain_types for name in node.writes)
        ):
            known.update(node.writes)
            folded.append(node)
        else:
            others.append(node)
    read = {*flow.outputs, *(name for node in others for name in node.reads)}
    if wanted := [name for node in folded for name in node.writes if name in read]:
        try:
            arrays = flow.session(folded, (), wanted).run({}, Allowance(flow.max_bytes))
        except TensorError as error:
            raise StateError(f"the graph's constants cannot be computed: {error}") from None
        flow.constants.update(zip(wanted, arrays, strict=True))
    flow.set_nodes(others)


def merge_twins(flow: Dataflow) -> None:
    """Keeps one of the nodes that compute the same, as each block's copy of a mask does.

    A node that only copies its input goes too.
    """
    pinned = {name for node in flow.nodes if not node.is_plain for name in node.reads}
    pinned.update(flow.outputs)
    twins: dict[str, str] = {}
    first: dict[Any, Any] = {}
    for name, array in flow.constants.items():
        if not flow.is_large(name):
            twins[name] = first.setdefault((array.dtype, array.shape, array.tobytes()), name)
    kept = []
    for node in flow.nodes:
        if node.is_plain:
            proto = onnx.NodeProto()
            proto.CopyFrom(node.proto)
            proto.input[:] = [twins.get(name, name) for name in node.inputs]
            node = Node(proto, node.position)
            if _copies(flow, node) and pinned.isdisjoint(node.writes):
                twins[node.writes[0]] = node.inputs[0]
                continue
            attributes = (each.SerializeToString() for each in proto.attribute)
            key = node.operator, *proto.input, *map(bool, proto.output), *attributes
            twin = first.setdefault(key, node)
            if twin is not node and pinned.isdisjoint(node.writes):
                twins.update(zip(node.writes, twin.writes, strict=True))
                continue
        kept.append(node)
    flow.set_nodes(kept)


def _copies(flow: Dataflow, node: Node) -> bool:
    source = node.operator in ("Identity", "Cast") and flow.inferred.get(node.inputs[0])
    return bool(source and source.type == flow.inferred[node.writes[0]].type)
