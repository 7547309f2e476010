"""From an answer's arrays to a `ModelInferResponse`. Outputs are always raw, as Triton's are."""

from functools import lru_cache

from sparse8_service.core.inference.classification import raw_bytes
from sparse8_service.core.results import Answer
from sparse8_service.grpc import wire
from sparse8_service.grpc.messages import message_class
from sparse8_service.registry.signature import DATATYPE_OF

_Response = message_class("ModelInferResponse")
_StreamResponse = message_class("ModelStreamInferResponse")
_ID, _RAW, _INFER_RESPONSE = map(wire.tag_of, (3, 6, 2))
_FINAL = _Response(parameters={"triton_final_response": {"bool_param": True}}).SerializeToString()
_Output = tuple[str, str, tuple[int, ...], tuple[float, int] | None]


def encode(answer: Answer, id: str, in_stream: bool) -> bytes:
    outputs = [
        (name, DATATYPE_OF[y.dtype], y.shape, answer.qparams.get(name))
        for name, y in answer.outputs.items()
    ]
    pieces: list[bytes | memoryview] = [_header(answer.name, answer.version, *outputs)]
    if answer.truncated_texts is not None:
        count = {"truncated_texts": {"int64_param": answer.truncated_texts}}
        pieces.append(_Response(parameters=count).SerializeToString())
    if id:
        text = id.encode()
        pieces += wire.prefix(_ID, len(text)), text
    for y in answer.outputs.values():
        raw = raw_bytes(y)
        pieces += wire.prefix(_RAW, len(raw)), raw
    if in_stream:
        pieces.append(_FINAL)
        pieces.insert(0, wire.prefix(_INFER_RESPONSE, sum(map(len, pieces))))
    return b"".join(pieces)


def encode_refusal(message: str, id: str) -> bytes:
    """A stream's answer to a request that failed."""
    response = _StreamResponse(error_message=message, infer_response=_Response.FromString(_FINAL))
    response.infer_response.id = id
    return bytes(response.SerializeToString())


@lru_cache(maxsize=256)
def _header(model: str, version: int, *outputs: _Output) -> bytes:
    response = _Response(model_name=model, model_version=str(version))
    for name, datatype, shape, qparams in outputs:
        output = response.outputs.add(name=name, datatype=datatype, shape=shape)
        if qparams:
            output.parameters["scale"].double_param = qparams[0]
            output.parameters["zero_point"].int64_param = qparams[1]
    return bytes(response.SerializeToString())
