"""Finds a pattern of operators in a graph, from its result backward, and fuses what it finds.

A pattern defines variables, and `y` is its result. This one is SiLU, after an optional bias:

    Pattern(
        op("biased", "Add", "x", "bias"),
        alias("biased", "x"),
        op("gate", "Sigmoid", "biased"),
        op("y", "Mul", "biased", "gate"),
    )

A variable's definitions are tried in order, and one with none matches any tensor. Operands may be
exchanged where that changes nothing. An attribute that the pattern doesn't name must have its
schema's default, so no later opset can add a setting that a kernel would ignore.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sparse8.graph.graph import Graph
from sparse8.graph.node import FusedNode, Fusion, Node

#: As an attribute's value: it may have any, which the pattern's user reads or knows not to matter.
ANY = object()
RESULT = "y"
_ALIAS = ""
_COMMUTATIVE = "Add", "Mul", "Min", "Max"
#: Exporters round an irrational constant to float32 in slightly different ways.
_TOLERANCE = 1e-6


class Op(NamedTuple):
    """One node. Text is a variable, and empty for an absent input. A number is a constant."""

    outputs: tuple[str, ...]
    operator: str
    inputs: tuple[str | float, ...]
    attributes: Mapping[str, Any]


def op(outputs: str, operator: str, *inputs: str | float, **attributes: Any) -> Op:
    return Op(tuple(outputs.split()), operator, inputs, attributes)


def alias(variable: str, other: str) -> Op:
    """The two may be one tensor. After another definition, it makes that one optional."""
    return Op((variable,), _ALIAS, (other,), {})


class Pattern:
    def __init__(self, *ops: Op) -> None:
        self.ops = ops
        self.definitions: dict[str, list[Op]] = defaultdict(list)
        for each in ops:
            for variable in each.outputs:
                self.definitions[variable].append(each)
        #: The operators that a match can end in.
        self.endings = frozenset(self._endings(RESULT))

    def _endings(self, variable: str) -> Iterator[str]:
        for each in self.definitions.get(variable, ()):
            is_alias = each.operator == _ALIAS
            yield from self._endings(str(each.inputs[0])) if is_alias else (each.operator,)


class Match(NamedTuple):
    #: The tensor of each variable.
    names: dict[str, str]
    #: The node of each variable that has one of its own.
    nodes: dict[str, Node]

    @property
    def inner(self) -> list[str]:
        """The tensors that it makes on the way to its result."""
        made = (self.names[variable] for variable in self.nodes)
        return [name for name in made if name != self.names[RESULT]]


#: A variable or a number of the pattern, and the tensor that must be it.
_Goal = tuple[str | float, str]


def matches(pattern: Pattern, graph: Graph, result: str) -> Iterator[Match]:
    """Each way in which the pattern makes this tensor, the preferred first."""

    def solve(goals: Sequence[_Goal], found: Match) -> Iterator[Match]:
        if not goals:
            yield found
            return
        (term, tensor), *rest = goals
        if not isinstance(term, str):
            value = graph.constants.scalar(tensor)
            if value is not None and math.isclose(value, term, rel_tol=_TOLERANCE):
                yield from solve(rest, found)
        elif term in found.names:
            if found.names[term] == tensor:
                yield from solve(rest, found)
        elif term not in pattern.definitions:
            yield from solve(rest, Match(found.names | {term: tensor}, found.nodes))
        else:
            for definition in pattern.definitions[term]:
                for operands, more in _ways(definition, term, tensor, found, graph):
                    yield from solve([*operands, *rest], more)

    if graph.producer(result, *pattern.endings):
        yield from solve([(RESULT, result)], Match({"": ""}, {}))


def _ways(
    definition: Op, variable: str, tensor: str, found: Match, graph: Graph
) -> Iterator[tuple[list[_Goal], Match]]:
    """The ways in which a tensor fits a definition, each with the goals that follow from it."""
    if definition.operator == _ALIAS:
        yield [(definition.inputs[0], tensor)], Match(found.names | {variable: tensor}, found.nodes)
        return
    node = graph.producer(tensor, definition.operator)
    if not node or not _fits(definition, node, graph):
        return
    made = dict(zip(definition.outputs, node.writes, strict=True))
    if made[variable] != tensor or any(found.names.get(x, made[x]) != made[x] for x in made):
        return
    found = Match(found.names | made, found.nodes | dict.fromkeys(made, node))
    operands = node.operands(len(definition.inputs))
    yield list(zip(definition.inputs, operands, strict=True)), found
    if definition.operator in _COMMUTATIVE:
        yield list(zip(definition.inputs, operands[::-1], strict=True)), found


def _fits(definition: Op, node: Node, graph: Graph) -> bool:
    wanted, count = definition.attributes, len(definition.outputs)
    return (
        len(node.writes) == count
        and all(node.outputs[:count])
        # Later opsets moved the axes from an attribute to an input.
        and not any(node.inputs[len(definition.inputs) + ("axes" in wanted) :])
        and all(it is ANY or graph.setting(node, name) == it for name, it in wanted.items())
        and graph.has_defaults(node, but=wanted)
    )


def fuse(
    graph: Graph,
    pattern: Pattern,
    describe: Callable[[Graph, Match], Fusion | None],
    exported: Sequence[str] = (),
) -> None:
    """Put one `FusedNode` in the place of each match that `describe` accepts.

    Nothing else may need a tensor inside a match, but for those of the `exported` variables,
    which then become further outputs.
    """
    replacements: dict[Node, list[Node]] = {}
    for last in reversed(graph.nodes):
        if last.operator not in pattern.endings or last in replacements or not last.writes:
            continue
        for match in matches(pattern, graph, last.writes[0]):
            body = sorted(set(match.nodes.values()), key=graph.position.__getitem__)
            operands = {name for x, name in match.names.items() if x not in pattern.definitions}
            shared = [name for name in match.inner if not graph.is_private(name, body)]
            if (
                body
                and replacements.keys().isdisjoint(body)
                and operands.isdisjoint(match.inner)
                and set(shared) <= {match.names[variable] for variable in exported}
                and (fusion := describe(graph, match)) is not None
            ):
                replacements |= {node: [] for node in body}
                replacements[last] = [FusedNode(fusion, body, [last.writes[0], *shared])]
                break
    graph.replace_nodes(replacements)
