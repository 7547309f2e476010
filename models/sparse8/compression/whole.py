"""Compressing a whole model. docs/guides/compress-models.md gives the method.

reading, rewriting, narrowing     an ONNX model to a `FloatGraph`, with each linear layer one node
samples                           batches to fit on, and batches to judge on
program, derivatives, objective   run the graph forward and backward
sensitivity, moments              what a change to each layer's weights costs
options, speeds, allocation       how much to take from each layer, and in which blocks
fitting, solver                   prune the layers in turn
recovery, learner                 distil from the float model
quantizing, tables, assembly      the int8 result
judging, agreement, verdict       compare it with ONNX Runtime's float and int8
pruner, job                       all of these in order
"""

from sparse8.compression.calibration.samples import FEWEST_SAMPLES
from sparse8.compression.evaluate.verdict import judge_result
from sparse8.compression.float_graph.reading import read_model
from sparse8.compression.job import Job, Request, Result

__all__ = ["FEWEST_SAMPLES", "Job", "Request", "Result", "judge_result", "read_model"]
