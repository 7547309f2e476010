"""From an output array to a response's bytes."""

import numpy as np
import orjson

from sparse8.spec import Array
from sparse8_service.http.protocol.decode import DTYPES, Request
from sparse8_service.http.protocol.messages import InferenceResponse, Output, OutputParameters

Pieces = list[bytes | memoryview]

# A number's text takes up to about this many times its own size.
JSON_GROWTH = 4
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
# Between two pieces another thread can take the interpreter.
_PIECE = 2**18
# Each uint8 as four characters, "  7,", so that one lookup writes a tensor's text.
_UINT8_TEXT = np.array([f"{value:3}," for value in range(256)], "S4").view(np.uint32)


def encode(
    y: Array, pair: tuple[float, int] | None, name: str, version: int, request: Request
) -> tuple[Pieces, int | None]:
    """The body's pieces, and the length of its JSON if a binary tensor follows that."""
    parameters: OutputParameters = {"scale": pair[0], "zero_point": pair[1]} if pair else {}
    output: Output = {"name": "output", "datatype": _DATATYPES[y.dtype], "shape": list(y.shape)}
    if request.binary_output:
        parameters["binary_data_size"] = y.nbytes
    if parameters:
        output["parameters"] = parameters
    response: InferenceResponse = {
        "model_name": name,
        "model_version": str(version),
        "outputs": [output],
    }
    if request.id is not None:
        response = {"id": request.id, **response}
    header = orjson.dumps(response)
    flat = y.ravel()
    if request.binary_output:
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
