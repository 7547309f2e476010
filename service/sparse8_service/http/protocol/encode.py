"""From an answer's arrays to a response's bytes."""

import numpy as np
import orjson

from sparse8.errors import TensorError, shown
from sparse8.spec import Array
from sparse8_service.core.results import Answer
from sparse8_service.core.signature import DATATYPE_OF
from sparse8_service.http.protocol.decode import Envelope
from sparse8_service.http.protocol.messages import InferenceResponse, Output, OutputParameters

Pieces = list[bytes | memoryview]

# Between two pieces another thread can take the interpreter.
_PIECE = 2**18
# Each uint8 as four characters, "  7,", so that one lookup writes a tensor's text.
_UINT8_TEXT = np.array([f"{value:3}," for value in range(256)], "S4").view(np.uint32)


def encode(answer: Answer, envelope: Envelope) -> tuple[Pieces, int | None]:
    """The body's pieces, and the length of its JSON if binary tensors follow that."""
    outputs: list[Output] = []
    tail: Pieces = []
    for name, y in answer.outputs.items():
        pair = answer.pairs.get(name)
        parameters: OutputParameters = {"scale": pair[0], "zero_point": pair[1]} if pair else {}
        output: Output = {"name": name, "datatype": DATATYPE_OF[y.dtype], "shape": list(y.shape)}
        if envelope.outputs.get(name, envelope.binary_output):
            parameters["binary_data_size"] = y.nbytes
            tail.append(y.ravel().view(np.uint8).data)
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
        header = orjson.dumps(response)
        return [header, *tail], len(header)
    text = _with_data(response, answer)
    return text + tail, sum(map(len, text)) if tail else None


def _with_data(response: InferenceResponse, answer: Answer) -> Pieces:
    pieces: Pieces = [orjson.dumps({**response, "outputs": []}).removesuffix(b"]}")]
    for output in response["outputs"]:
        described = orjson.dumps(output)
        if "binary_data_size" in output.get("parameters", ()):
            pieces += described, b","
        else:
            data = _text(answer.outputs[output["name"]].ravel(), output["name"])
            pieces += described[:-1], b',"data":[', *data, b"]}", b","
    pieces[-1] = b"]}"
    return pieces


def _text(flat: Array, name: str) -> Pieces:
    pieces: Pieces = []
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        if piece.dtype == np.uint8 and flat.size >= 1024:  # people read the short ones
            pieces += _UINT8_TEXT.take(piece, mode="wrap").view(np.uint8).data[:-1], b","
            continue
        text = orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY)
        if b"n" in text:  # null, which is what orjson makes of these
            raise TensorError(
                f"the output {shown(name)} holds {piece[~np.isfinite(piece)][0]}, "
                "which JSON cannot carry; ask for it in binary"
            )
        pieces += memoryview(text)[1:-1], b","
    return pieces[:-1]
