"""Puts int8 layers into their graph."""

from collections.abc import Mapping
from dataclasses import replace

from sparse8.compression.float_graph import FloatGraph, Layers
from sparse8.compression.quantize.smoothing import Quantized
from sparse8.spec.activations import NONE
from sparse8.spec.model import ChainState, ModelState
from sparse8.spec.state import LayerState


def assembled(graph: FloatGraph, layers: Mapping[str, Quantized], floats: Layers) -> ModelState:
    """A chain if the graph is one, and otherwise a network. `floats` are not quantized."""
    if floats:
        graph = replace(graph, layers=graph.layers | floats).with_float_layers(floats)
    if smoothings := {name: each.smoothing for name, each in layers.items() if each.smoothing}:
        graph = graph.with_smoothing(smoothings)
    states = {name: each.state for name, each in layers.items()}
    if not graph.is_chain:
        return graph.to_state(states)
    return ChainState([_ending_in(node.activation, states[node.layer]) for node in graph.linears])


def _ending_in(activation: str, state: LayerState) -> LayerState:
    return state if activation == NONE else state.replace(activation=activation)
