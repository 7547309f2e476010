"""An ONNX graph, run as steps: our kernels, and stretches of ONNX Runtime between them.

dataflow     the graph with its constants and types
patterns/    find the nodes that a kernel of ours can stand for
schedule     orders the steps, and gathers all other nodes into stretches
steps/       one class for each kind of step
engine       `Network`, which checks a call and runs the steps
"""
