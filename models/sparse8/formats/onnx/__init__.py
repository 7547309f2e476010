"""ONNX graphs as ONNX Runtime's quantizer writes them: QDQ, QOperator and dynamic."""

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto

from sparse8.errors import FormatError
from sparse8.formats.contents import Contents
from sparse8.formats.graph import Graph
from sparse8.formats.limits import Limits
from sparse8.formats.onnx.lowering import Lowering


def scan(data: bytes, limits: Limits) -> Contents:
    try:
        model = ModelProto.FromString(bytes(data))
    except (DecodeError, UnicodeError) as cause:
        raise FormatError(f"the file is truncated, damaged or not ONNX: {cause}") from None
    if not model.HasField("graph"):
        raise FormatError("the file is truncated or not ONNX: it has no graph")
    lowering = Lowering(model.graph)
    # Older exporters list the weights among the inputs.
    inputs = [
        item.name for item in model.graph.input if item.name not in lowering.constants.tensors
    ]
    outputs = [item.name for item in model.graph.output]
    return Graph(lowering.steps(), inputs, outputs, folds_relu=True).contents()
