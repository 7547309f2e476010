"""Finds the four layers around each attention, and gives it fewer or narrower heads."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparse8.compression.float_graph.executor import FloatExecutor, Tensors
from sparse8.compression.float_graph.graph import FloatGraph
from sparse8.errors import Sparse8Error
from sparse8.graph import FusedNode, Graph, Linear, Node, passes
from sparse8.graph.fusions import Attention, fuse_attention
from sparse8.spec.activations import NONE
from sparse8.spec.values import Array

_VIEWS = "Reshape", "Transpose"
_BY_HEAD, _BY_HEAD_AND_FEATURE = (0, 2, 1, 3), (0, 2, 3, 1)
_SAME = 1e-3


class HeadShape(NamedTuple):
    heads: int
    key_width: int
    value_width: int


@dataclass(frozen=True)
class AttentionBlock:
    #: The layers that give the queries, keys and values, and the one that reads the result.
    layers: tuple[str, str, str, str]
    attention: Attention
    result: str
    shape: HeadShape
    #: Not if each head has a bias of its own.
    may_lose_heads: bool = True


def channels_of(heads: Array, width: int, full_width: int) -> Array:
    """The first `width` channels of each of these heads."""
    return np.asarray(heads[:, None] * full_width + np.arange(width)).ravel()


def find_attention_blocks(
    source: FloatGraph, program: FloatExecutor, batch: Tensors
) -> list[AttentionBlock]:
    """Those that a trial on this batch shows can be resized."""
    blocks = list(_candidates(source, program, batch))
    for tried in blocks, [replace(block, may_lose_heads=False) for block in blocks]:
        # Every other one, as blocks may share a mask that has the shape of one of them.
        halves = filter(None, (tried[::2], tried[1::2]))
        if all(_passes_trial(source, program, half, batch) for half in halves):
            return tried
    return []


def with_heads(source: FloatGraph, shapes: Mapping[AttentionBlock, HeadShape]) -> FloatGraph:
    """The graph for layers of these shapes. Its `layers` are still the source's."""
    graph, linears = source.graph.copy(), {node.layer: node for node in source.linears}
    replacements: dict[Node, list[Node]] = {}

    def reshaped(x: str, y: str, *sizes: int) -> Node:
        graph.constants.arrays[f"{y}:shape"] = np.array([0, 0, *sizes], np.int64)
        return Node.new("Reshape", [x, f"{y}:shape"], y)

    for block, (heads, key_width, value_width) in shapes.items():
        attention, (*firsts, last) = block.attention, (linears[name] for name in block.layers)
        key_order = _BY_HEAD if attention.is_onnx_operator else _BY_HEAD_AND_FEATURE
        operands = (
            (attention.queries, key_width, _BY_HEAD),
            (attention.keys, key_width, key_order),
            (attention.values, value_width, _BY_HEAD),
        )
        for linear, (operand, width, order) in zip(firsts, operands, strict=True):
            replacements[linear] = [_resized(linear, linear.in_features, heads * width)]
            replacements[graph.producers[operand]] = [
                reshaped(linear.writes[0], f"{operand}:heads", heads, width),
                Node.new("Transpose", [f"{operand}:heads"], operand, perm=order),
            ]
        (joined,) = last.inputs
        replacements[last] = [_resized(last, heads * value_width, last.out_features)]
        replacements[graph.producers[joined]] = [
            Node.new("Transpose", [block.result], f"{joined}:heads", perm=_BY_HEAD),
            reshaped(f"{joined}:heads", joined, heads * value_width),
        ]
    graph.replace_nodes(replacements)
    passes.eliminate_dead_nodes(graph)
    passes.infer_types(graph)
    return replace(source, graph=graph)


def _resized(node: Linear, in_features: int, out_features: int) -> Linear:
    node = copy(node)
    node.in_features, node.out_features = in_features, out_features
    return node


def _candidates(
    source: FloatGraph, program: FloatExecutor, batch: Tensors
) -> Iterator[AttentionBlock]:
    fused = source.graph.copy()
    fuse_attention(fused)
    nodes = [node for node in fused.nodes if isinstance(node, FusedNode)]
    operands = {name for node in nodes for name in node.inputs[:3]}
    tensors = program.run(source.layers, batch, operands) if nodes else {}
    for node in nodes:
        attention: Attention = node.fusion
        around = [_layer_before(fused, name) for name in node.inputs[:3]]
        around.append(_layer_after(fused, node.writes[0]))
        names = [x.layer for x in around if x and len(program.uses[x.layer]) == 1]
        # A scale that follows from the heads' width would change with it.
        if len(names) < 4 or attention.factors or attention.divides_by_root_of_features:
            continue
        queries, values = tensors[attention.queries], tensors[attention.values]
        if queries.ndim == values.ndim == 4 and all(x.activation == NONE for x in around[:3] if x):
            shape = HeadShape(queries.shape[1], queries.shape[3], values.shape[3])
            yield AttentionBlock(
                (names[0], names[1], names[2], names[3]), attention, node.writes[0], shape
            )


def _readers(graph: Graph, name: str) -> list[Node]:
    return [node for node in graph.consumers[name] if node.operator != "Shape"]


def _layer_before(graph: Graph, name: str) -> Linear | None:
    while len(_readers(graph, name)) == 1 and (view := graph.producer(name, *_VIEWS)):
        name = view.inputs[0]
        if isinstance(node := graph.producers.get(name), Linear):
            return node if len(_readers(graph, name)) == 1 and name not in graph.outputs else None
    return None


def _layer_after(graph: Graph, name: str) -> Linear | None:
    while len(readers := _readers(graph, name)) == 1 and readers[0].operator in _VIEWS:
        name = readers[0].writes[0]
        if isinstance(node := graph.only_consumer(name), Linear):
            return node
    return None


def _passes_trial(
    source: FloatGraph, program: FloatExecutor, blocks: Sequence[AttentionBlock], batch: Tensors
) -> bool:
    """Whether removing some channels gives what setting them to zero does."""
    zeroed, narrow, shapes = dict(source.layers), dict(source.layers), {}
    try:
        for block in blocks:
            count, key_width, value_width = block.shape
            heads = np.arange(int(block.may_lose_heads and count > 1), count)
            shape = shapes[block] = HeadShape(len(heads), -(-key_width // 2), -(-value_width // 4))
            keys = channels_of(heads, shape.key_width, key_width)
            values = channels_of(heads, shape.value_width, value_width)
            for name, kept in zip(block.layers, (keys, keys, values), strict=False):
                layer = source.layers[name]
                gains = np.isin(np.arange(layer.out_features), kept).astype(np.float32)
                zeroed[name], narrow[name] = layer.followed_by(gains, 0 * gains), layer.part(kept)
            narrow[block.layers[3]] = source.layers[block.layers[3]].part(features=values)
        wanted = [*source.outputs, *(program.sites[block.layers[3]].output for block in blocks)]
        expected = program.run(zeroed, batch, wanted)
        found = FloatExecutor(with_heads(source, shapes)).run(narrow, batch, wanted)
        return all(_is_same(found[name], expected[name]) for name in wanted)
    except (Sparse8Error, ValueError, IndexError):  # the graph fixes these sizes somewhere else
        return False


def _is_same(found: Array, expected: Array) -> bool:
    found, expected = (np.nan_to_num(x.astype(np.float64)) for x in (found, expected))
    gap = np.linalg.norm(found - expected)
    return found.shape == expected.shape and bool(gap <= _SAME * np.linalg.norm(expected))
