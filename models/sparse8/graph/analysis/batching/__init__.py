"""Proves that a batch's samples don't affect each other, and that padding affects no real token.

This is abstract interpretation: each node maps `Facts` about its inputs to facts about its
outputs. A node with no rule, or whose rule can't tell, gives none, and then nothing is proved for
what depends on it. A `Linear` is taken to treat its rows apart, which is untrue of a layer that
quantizes dynamically per tensor: the caller must rule that out.

facts          symbolic sizes, and what is known of a tensor
size_rules     shape arithmetic, and the index arithmetic with which exporters build masks
layout_rules   operators that only move values
value_rules    operators that compute
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from sparse8.graph.analysis.batching import layout_rules, size_rules, value_rules
from sparse8.graph.analysis.batching.facts import (
    BATCH,
    TOKENS,
    Facts,
    Operands,
    Size,
    Symbol,
    UnprovableError,
    constant_size,
    facts_of_constant,
)
from sparse8.graph.graph import Graph
from sparse8.graph.node import Node, unfused
from sparse8.spec.values import Array

__all__ = ["BATCH", "TOKENS", "Batching", "Facts", "Padding", "Symbol", "interpret"]

_RULES = layout_rules.RULES | value_rules.RULES
#: A mask is 0 at padding, or 1 as PyTorch's is. Ids that serve as a mask mostly are too.
_PADDING_VALUES = 0, 1
_MAX_MASK_CANDIDATES = 4


@dataclass(frozen=True)
class Padding:
    """A sample's padding is the run of `value` at the end of its row of the input `mask`.

    What is proved holds for a sample that has a real token, and `value` nowhere before that run.
    It takes a score of -10,000 or less to get no attention, and activations to be finite.
    """

    mask: str
    value: int
    facts: Mapping[str, Facts]

    def is_invisible(self, outputs: Iterable[str]) -> bool:
        """Whether cutting the padding off changes these only by leaving out zeros."""
        return all(
            not (facts := self.facts[name]).sees_padding
            and all(x.padding == 0 for x in facts.symbols if x == TOKENS)
            and all(axis == (TOKENS,) for axis in facts.shape if TOKENS in axis)
            for name in outputs
        )


class Batching:
    """Axis 0 of each input is taken for the samples, and a free axis 1 for their tokens."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.facts = interpret(graph)
        #: The inputs whose axis 1 is the tokens.
        self.token_inputs = [
            name
            for name in graph.inputs
            if name in self.facts and TOKENS in self.facts[name].symbols
        ]

    def applies_to(self, inputs: Mapping[str, Array]) -> bool:
        """Whether a call's inputs agree on the number of samples, and on that of tokens."""
        counts = {x.shape[:1] for x in inputs.values()}
        lengths = {inputs[name].shape[1] for name in self.token_inputs}
        return len(counts) == 1 and len(lengths) <= 1

    def is_independent(self, outputs: Iterable[str]) -> bool:
        """Whether axis 0 of each is the samples, and no sample affects another's part."""
        found = (self.facts.get(name) for name in outputs)
        return all(x and not x.depends_on_batch and x.shape[:1] == ((BATCH,),) for x in found)

    @cached_property
    def padding(self) -> Padding | None:
        """The input that marks padding, if with it no output's real tokens depend on padding."""
        outputs = self._graph.outputs
        if not self.is_independent(outputs):
            return None
        masks = [name for name in self.token_inputs if len(self.facts[name].shape) == 2]
        # The name only spares trials.
        masks.sort(key=lambda name: "mask" not in name)
        # If nothing mixes the tokens, no input stands out as a mask.
        if any(self.facts[name].sees_padding for name in outputs):
            for mask in masks[:_MAX_MASK_CANDIDATES]:
                for value in _PADDING_VALUES:
                    facts = interpret(self._graph, {mask: value})
                    if not any(facts[name].sees_padding for name in outputs):
                        return Padding(mask, value, facts)
        return None


def interpret(graph: Graph, padding: Mapping[str, int] | None = None) -> dict[str, Facts]:
    """For each tensor that has any. `padding` gives an input's value at padded tokens."""
    known = {name: facts_of_constant(array) for name, array in graph.constants.arrays.items()}
    for name in graph.inputs:
        shape = graph.shape(name)
        if not shape or isinstance(shape[0], int):
            return {}
        axes: list[Size] = [
            constant_size(size) if isinstance(size, int) else (Symbol(f"input {size}"),)
            for size in shape
        ]
        axes[0] = (BATCH,)
        if len(shape) > 1 and not isinstance(shape[1], int):
            axes[1] = (replace(TOKENS, padding=(padding or {}).get(name)),)
        known[name] = Facts(tuple(axes)).checked()
    for node in unfused(graph.nodes):
        if all(name in known for name in node.reads):
            # Where ONNX Runtime doesn't know a rank, it has not checked the node's axes.
            with suppress(UnprovableError, IndexError, ValueError):
                known |= _apply(graph, node, known)
    return known


def _apply(graph: Graph, node: Node, known: Mapping[str, Facts]) -> dict[str, Facts]:
    operands = Operands(graph, node, [known.get(name) for name in node.inputs])
    rule = size_rules.RULES.get(node.operator)
    found: Facts | list[Facts] | None = rule(operands) if rule else None
    if found is None:
        if node.operator not in _RULES:
            raise UnprovableError
        found = _RULES[node.operator](operands)
    outputs = found if isinstance(found, list) else [found]
    return {name: x.checked() for name, x in zip(node.outputs, outputs, strict=False) if name}
