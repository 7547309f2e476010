"""From an answer's arrays to a response's bytes."""

import numpy as np
import orjson

from sparse8.spec import Array
from sparse8_service.core.results import Answer
from sparse8_service.core.signature import DATATYPE_OF, OUTPUT
from sparse8_service.http.protocol.decode import Envelope
from sparse8_service.http.protocol.messages import InferenceResponse, Output, OutputParameters

Pieces = list[bytes | memoryview]

# Between two pieces another thread can take the interpreter.
_PIECE = 2**18
# Each uint8 as four characters, "  7,", so that one lookup writes a tensor's text.
_UINT8_TEXT = np.array([f"{value:3}," for value in range(256)], "S4").view(np.uint32)


def encode(answer: Answer, envelope: Envelope) -> tuple[Pieces, int | None]:
    """The body's pieces, and the length of its JSON if a binary tensor follows that."""
    y, pair = answer.outputs[OUTPUT], answer.pairs.get(OUTPUT)
    parameters: OutputParameters = {"scale": pair[0], "zero_point": pair[1]} if pair else {}
    output: Output = {"name": "output", "datatype": DATATYPE_OF[y.dtype], "shape": list(y.shape)}
    if envelope.binary_output:
        parameters["binary_data_size"] = y.nbytes
    if parameters:
        output["parameters"] = parameters
    response: InferenceResponse = {
        "model_name": answer.name,
        "model_version": str(answer.version),
        "outputs": [output],
    }
    if envelope.id is not None:
        response = {"id": envelope.id, **response}
    header = orjson.dumps(response)
    flat = y.ravel()
    if envelope.binary_output:
        return [header, flat.view(np.uint8).data], len(header)
    return [header.removesuffix(b"}]}"), b',"data":[', *_text(flat), b"]}]}"], None


def _text(flat: Array) -> Pieces:
    pieces: Pieces = []
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        if piece.dtype == np.uint8 and flat.size >= 1024:  # people read the short ones
            pieces += _UINT8_TEXT.take(piece, mode="wrap").view(np.uint8).data[:-1], b","
        else:
            pieces += memoryview(orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY))[1:-1], b","
    return pieces[:-1]
