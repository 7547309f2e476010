"""A block that runs several times, as ALBERT's does, has each of its layers once."""

import zlib
from dataclasses import replace

import numpy as np

from sparse8.compression.float_graph.graph import FloatGraph
from sparse8.spec.float_layer import FloatLayer


def share_weights(source: FloatGraph) -> FloatGraph:
    """Layers of equal weights and biases become the first of them, with several uses."""
    by_checksum: dict[int, list[str]] = {}
    shared = {}
    for name, layer in source.layers.items():
        alike = by_checksum.setdefault(zlib.crc32(np.ascontiguousarray(layer.weight).data), [])
        if first := next((x for x in alike if _are_equal(source.layers[x], layer)), None):
            shared[name] = first
        else:
            alike.append(name)
    graph = source.graph.copy()
    graph.replace_nodes(
        {x: [x.replace(layer=shared[x.layer])] for x in source.linears if x.layer in shared}
    )
    layers = {name: layer for name, layer in source.layers.items() if name not in shared}
    return replace(source, graph=graph, layers=layers)


def _are_equal(first: FloatLayer, second: FloatLayer) -> bool:
    if first.bias is None or second.bias is None:
        same_bias = first.bias is second.bias
    else:
        same_bias = np.array_equal(first.bias, second.bias)
    return same_bias and np.array_equal(first.weight, second.weight)
