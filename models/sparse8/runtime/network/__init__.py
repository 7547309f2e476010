"""A network as a list of steps: our kernels, with subgraphs of ONNX Runtime between them.

engine     `Network`, which checks a call and runs the steps
lowering   turns a graph's nodes into steps; it has the table of fused operators
steps/     one file for each kind of step
limits     holds a call to its time and its memory
"""
