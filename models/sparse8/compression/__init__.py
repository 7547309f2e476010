"""From a float model to a pruned, quantized one. `pipeline.py` gives the stages in order."""

from sparse8.compression import report
from sparse8.compression.calibration.samples import Interface, Samples
from sparse8.compression.evaluate.wording import percentage
from sparse8.compression.float_graph import read_float_model
from sparse8.compression.float_model import FloatModel
from sparse8.compression.model_agreement import compare, interface_of
from sparse8.compression.options import Options
from sparse8.compression.pipeline import Pipeline
from sparse8.compression.progress import Progress
from sparse8.compression.result import Result
from sparse8.compression.single_layer import compress

__all__ = [
    "FloatModel",
    "Interface",
    "Options",
    "Pipeline",
    "Progress",
    "Result",
    "Samples",
    "compare",
    "compress",
    "interface_of",
    "percentage",
    "read_float_model",
    "report",
]
