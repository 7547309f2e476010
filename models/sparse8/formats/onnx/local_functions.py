"""Inlines a model's local functions, once it is known that the result is of a bounded size."""

from collections import Counter
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, checker, defs, inliner, shape_inference

from sparse8.errors import FormatError, shown
from sparse8.formats.limits import Limits
from sparse8.graph.node import default_attributes
from sparse8.graph.proto_traversal import STANDARD_DOMAINS, every_node, nested, standard_opset

_LARGEST_ARGUMENT = 4096
_FAILURES = (
    *(RuntimeError, ValueError, IndexError),
    *(checker.ValidationError, shape_inference.InferenceError),
)


def inlined(model: ModelProto) -> ModelProto:
    """A function of another opset keeps the meaning that it has there. `model` may change."""
    opset, must_convert = standard_opset(model), False
    for function in model.functions:
        operators = {x.op_type for x in nested(function.node) if x.domain in STANDARD_DOMAINS}
        for own in function.opset_import:
            if own.domain not in STANDARD_DOMAINS or not opset:
                continue
            # Conversion needs the type of each operand, which ONNX may be unable to infer.
            if all(_signature(x, own.version) == _signature(x, opset) for x in operators):
                own.version = opset
            else:
                must_convert = True
    try:
        return inliner.inline_local_functions(model, convert_version=must_convert)
    except _FAILURES as cause:
        raise FormatError(f"the functions can't be inlined: {shown(str(cause))}") from None


def _signature(operator: str, opset: int) -> Any:
    """Most new versions of an operator only take more types, and this stays the same."""
    if not 0 < opset <= defs.onnx_opset_version() or not defs.has(operator, opset):
        return None
    inputs = [each.name for each in defs.get_schema(operator, opset).inputs]
    return inputs, default_attributes(operator, opset)


def check_inlined_size(model: ModelProto, limits: Limits) -> None:
    """Each call of a function copies it, so a small file can stand for a huge graph."""
    bodies = {(each.domain, each.name, each.overload): each for each in model.functions}
    if len(bodies) < len(model.functions):
        raise FormatError("the file is damaged: two of its functions have one name")
    calls = {key: Counter(map(_callee, nested(body.node))) for key, body in bodies.items()}
    try:
        order = [key for key in TopologicalSorter(calls).static_order() if key in bodies]
    except CycleError as cycle:
        raise FormatError(f"the function {shown(cycle.args[1][0][1])} calls itself") from None

    copies, size = Counter(map(_callee, nested(model.graph.node))), 0
    for key in reversed(order):
        limits.check("max_nodes", copies[key], "the number of the graph's nodes")
        copies.update({callee: count * copies[key] for callee, count in calls[key].items()})
        size += copies[key] * bodies[key].ByteSize()
    limits.check("max_nodes", copies.total(), "the number of the graph's nodes")
    limits.check("max_inflated_bytes", size, "the size of the graph's functions, inlined")
    for node in every_node(model):
        # What a call hands to a function may be copied any number of times more.
        if _callee(node) in bodies:
            _check_arguments(node.attribute, node.op_type)
    for function in model.functions:
        _check_arguments(function.attribute_proto, function.name)


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _check_arguments(attributes: Iterable[AttributeProto], function: str) -> None:
    for item in attributes:
        if item.HasField("g") or item.graphs or item.ByteSize() > _LARGEST_ARGUMENT:
            raise FormatError(
                f"the function {shown(function)} takes a graph or over {_LARGEST_ARGUMENT} bytes "
                f"as its attribute {shown(item.name)}; inline it first, with onnx.inliner"
            )
