"""Runs a network: as one compiled program if it can, or else as steps with ONNX Runtime between.

engine      `Network`, which checks a call
runners     choose how to run it, on one graph or on a cascade's two
batches     drops a batch's padding, and cuts it into pieces
compiled/   compiles a graph into one program of our kernels
stepwise    runs any graph's steps from Python
lowering    turns a graph's nodes into steps; it has the table of fused operators
steps/      one file for each kind of step
limits      holds a call to its time and its memory
peak_memory a call's memory, from its shapes
profiling   times a call's steps
"""
