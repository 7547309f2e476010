"""An ONNX graph, run as steps: our kernels, and stretches of ONNX Runtime between them.

dataflow     the graph with its constants
survey       checks it, and finds each tensor's type
simplify     folds constants, and merges nodes that compute the same
patterns/    find the nodes that a kernel of ours can stand for
schedule     orders the steps, and gathers all other nodes into stretches
steps/       one class for each kind of step
engine       `Network`, which checks a call and runs the steps
"""
