"""The float model as the compressor sees it: a graph in which each linear layer is one node.

graph                     `FloatGraph`, and the ways from it to something that can be stored
from_onnx, from_layers    make one from an ONNX model, a chain or a traced module
scikit_learn              the class names, outputs and scalers that skl2onnx writes
layer_folding, token_narrowing, weight_sharing, int8_tables     passes over it
attention_blocks          finds the layers around each attention, and resizes its heads
executor, derivatives, gelu    run it forward and backward
"""

from sparse8.compression.float_graph.executor import (
    FloatExecutor,
    LayerSite,
    Tensors,
    as_rows,
    linear,
)
from sparse8.compression.float_graph.from_layers import of_chain, of_trace
from sparse8.compression.float_graph.from_onnx import of_onnx, read_float_model
from sparse8.compression.float_graph.graph import FloatGraph, Layers
from sparse8.compression.float_graph.int8_tables import with_small_tables
from sparse8.compression.float_graph.layer_folding import fold_activations

__all__ = [
    "FloatExecutor",
    "FloatGraph",
    "LayerSite",
    "Layers",
    "Tensors",
    "as_rows",
    "fold_activations",
    "linear",
    "of_chain",
    "of_onnx",
    "of_trace",
    "read_float_model",
    "with_small_tables",
]
