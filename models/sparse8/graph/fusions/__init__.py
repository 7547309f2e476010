"""Passes that each recognise one computation, in all its spellings, and leave one node for it."""

from sparse8.graph.fusions.activations import Activation, fuse_activations
from sparse8.graph.fusions.attention import Attention, fuse_attention
from sparse8.graph.fusions.elementwise import Elementwise, fuse_elementwise
from sparse8.graph.fusions.layer_norm import LayerNorm, fuse_layer_norms, fuse_skip_layer_norms

__all__ = [
    "Activation",
    "Attention",
    "Elementwise",
    "LayerNorm",
    "fuse_activations",
    "fuse_attention",
    "fuse_elementwise",
    "fuse_layer_norms",
    "fuse_skip_layer_norms",
]
