"""From a graph's operators to a chain of layers: what the ONNX and QCIR readers share.

operator_ir   a node as its part in a quantized layer
folding     a product and the operators after it, as one layer
finder      whether the graph is a chain, and each of its layers
"""
