"""From an answer's arrays to a response's bytes."""

from collections.abc import Iterable, Iterator

import numpy as np
import orjson

from sparse8.errors import TensorError, shown
from sparse8.spec import Array
from sparse8_service.core.inference.classification import raw_bytes
from sparse8_service.core.results import Answer
from sparse8_service.http.protocol.decode import Envelope
from sparse8_service.http.protocol.messages import InferenceResponse, Output, OutputParameters
from sparse8_service.registry.signature import DATATYPE_OF

Piece = bytes | memoryview
Pieces = list[Piece]

# The values that are written at a time: a millisecond or two of floats.
_PIECE = 2**15
# Each uint8 as four characters, "  7,", so that one lookup writes a tensor's text.
_UINT8_TEXT = np.array([f"{value:3}," for value in range(256)], "S4").view(np.uint32)


def encode(answer: Answer, envelope: Envelope) -> tuple[Iterable[Piece], Pieces]:
    """The body's JSON, which is written as it is iterated, and the binary tensors after it."""
    outputs: list[Output] = []
    tail: Pieces = []
    for name, y in answer.outputs.items():
        qparams = answer.qparams.get(name)
        parameters: OutputParameters = {}
        if qparams:
            parameters["scale"], parameters["zero_point"] = qparams
        output: Output = {"name": name, "datatype": DATATYPE_OF[y.dtype], "shape": list(y.shape)}
        if envelope.outputs.get(name, envelope.binary_output):
            tail.append(raw := raw_bytes(y))
            parameters["binary_data_size"] = len(raw)
        if parameters:
            output["parameters"] = parameters
        outputs.append(output)
    response: InferenceResponse = {
        "model_name": answer.name,
        "model_version": str(answer.version),
        "outputs": outputs,
    }
    if envelope.id is not None:
        response = {"id": envelope.id, **response}
    if len(tail) == len(outputs):
        return [orjson.dumps(response)], tail
    return _with_data(response, answer), tail


def _with_data(response: InferenceResponse, answer: Answer) -> Iterator[Piece]:
    before = orjson.dumps({**response, "outputs": []}).removesuffix(b"]}")
    for output in response["outputs"]:
        described = orjson.dumps(output)
        if "binary_data_size" in output.get("parameters", ()):
            yield before + described
        else:
            yield before + described[:-1] + b',"data":['
            yield from _text(answer.outputs[output["name"]].ravel(), output["name"])
            yield b"]}"
        before = b","
    yield b"]}"


def _text(flat: Array, name: str) -> Iterator[Piece]:
    for start in range(0, flat.size, _PIECE):
        if start:
            yield b","
        piece = flat[start : start + _PIECE]
        if piece.dtype == np.uint8 and flat.size >= 1024:  # people read the short ones
            yield _UINT8_TEXT.take(piece, mode="wrap").view(np.uint8).data[:-1]
            continue
        if piece.dtype.kind == "O":
            yield memoryview(orjson.dumps(piece.tolist()))[1:-1]
            continue
        text = orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY)
        if b"n" in text:  # null, which is what orjson makes of these
            raise TensorError(
                f"the output {shown(name)} holds {piece[~np.isfinite(piece)][0]}, "
                "which JSON cannot carry; ask for it in binary"
            )
        yield memoryview(text)[1:-1]
