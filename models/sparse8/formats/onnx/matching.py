"""Finds a formula in a graph, from its result backward."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from onnx import NodeProto

from sparse8.errors import FormatError
from sparse8.formats.onnx.constants import Constants
from sparse8.formats.onnx.formulas import Formula, Line
from sparse8.formats.onnx.nodes import attribute, operands

_COMMUTATIVE = ("Add", "Mul", "Min", "Max")
_Names = dict[str, str]
_Goal = tuple[str | float, str]
"""A variable or a number of the formula, and the tensor that must be it."""


class Match(NamedTuple):
    names: _Names
    """The tensor of each variable."""
    inner: list[str]
    """The tensors that the formula makes on the way to its result."""


def matches(formula: Formula, result: str, constants: Constants) -> Iterator[Match]:
    lines = {variable: line for line in formula for variable in line.outputs}

    def solve(goals: Sequence[_Goal], names: _Names) -> Iterator[_Names]:
        if not goals:
            yield names
            return
        (term, tensor), *rest = goals
        if not isinstance(term, str):
            if constants.equals(tensor, term):
                yield from solve(rest, names)
        elif term in names:
            if names[term] == tensor:
                yield from solve(rest, names)
        elif term not in lines:
            yield from solve(rest, names | {term: tensor})
        elif (node := constants.maker(tensor, lines[term].operator)) is not None:
            made = dict(zip(lines[term].outputs, node.output, strict=False))
            if made.get(term) == tensor:
                for inputs in _operand_orders(lines[term], node, constants):
                    yield from solve([*inputs, *rest], names | made)

    for names in solve([("y", result)], {"": ""}):
        if lines.keys() <= names.keys():
            yield Match(names, [names[variable] for variable in lines if variable != "y"])


def _operand_orders(line: Line, node: NodeProto, constants: Constants) -> Iterator[list[_Goal]]:
    """The ways in which the node's operands may be the line's; none if it is another operator."""
    count = len(line.inputs)
    if len(node.input) > count + ("axes" in line.attributes) or len(node.output) > len(
        line.outputs
    ):
        return
    if any(_setting(node, name, constants) != value for name, value in line.attributes.items()):
        return
    inputs = operands(node, count)
    yield list(zip(line.inputs, inputs, strict=True))
    if line.operator in _COMMUTATIVE:
        yield list(zip(line.inputs, inputs[::-1], strict=True))


def _setting(node: NodeProto, name: str, constants: Constants) -> Any:
    if name != "axes":
        return attribute(node, name, "i", 1 if name == "keepdims" else None)
    if attribute(node, "noop_with_empty_axes", "i", 0):
        return None
    # Later opsets moved the axes from an attribute to an input.
    if not (axes := operands(node, 2)[1]):
        return tuple(attribute(node, "axes", "ints", ()))
    with suppress(FormatError):
        return tuple(constants.array(axes).ravel()[:32].tolist())
    return None
