"""The one graph that the ONNX reader, the runtime and the compressor all work on.

graph, node, constants   `Graph`, and what it holds
dag, protos              producers, consumers and order; walks over ONNX's messages
matcher                  finds a pattern of operators, and replaces it with one fused node
passes/                  type inference, constant folding, and the removal of needless nodes
fusions/                 attention, layer norm, activations and elementwise runs, one file each
analysis/                facts about a graph, found without changing it
cascade                  writes and finds the choice between a cheap model and an exact one
subgraph_extraction      runs some of a graph's nodes on ONNX Runtime
input_rules              checks a call's inputs against the graph
"""

from sparse8.graph.graph import Graph
from sparse8.graph.node import MICROSOFT_DOMAIN, FusedNode, Linear, Node
from sparse8.graph.tensor_types import TensorType

__all__ = ["MICROSOFT_DOMAIN", "FusedNode", "Graph", "Linear", "Node", "TensorType"]
