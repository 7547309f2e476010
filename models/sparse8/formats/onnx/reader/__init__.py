"""Finds the int8 layers of an ONNX graph.

file_graph   the graph, and its constants as weights, biases and quantization parameters
qattention   takes the layer out of ONNX Runtime's fused attention
products     the forms in which tools write an int8 product
operators    each node as its part in a layer, for `formats/chains/`
network      a graph that is no chain, with one node for each layer
left_out     why each other product stays on ONNX Runtime
"""
