"""A curl command that calls a model as it stands."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence

from sparse8_service.registry.signature import TensorMetadata

# Past this the shell writes the values: a command's argument may have only 128 KB.
_WRITTEN_OUT = 4096
# A free size other than the batch: enough for an image's convolutions, and for a short text.
_IMAGE_SIDE, _LENGTH = 32, 8


def curl_command(url: str, inputs: Sequence[TensorMetadata], needs_key: bool) -> str:
    curl = f"curl {shlex.quote(url)}"
    if needs_key:
        curl += ' -H "Authorization: Bearer $SPARSE8_API_KEY"'
    parts = list(_body(inputs))
    if sum(times for _, times in parts) <= _WRITTEN_OUT:
        return f"{curl} \\\n  -d {shlex.quote(''.join(text * times for text, times in parts))}"
    steps = (
        f"printf %s {shlex.quote(text)}" if times == 1 else f"yes {text} | head -n {times}"
        for text, times in parts
        if times
    )
    return "{ " + "\n  ".join(steps) + f"\n}} | {curl} --data-binary @-"


def _body(inputs: Sequence[TensorMetadata]) -> Iterator[tuple[str, int]]:
    """Pieces of JSON, each with the number of times that it is repeated."""
    text = '{"inputs": ['
    for index, tensor in enumerate(inputs):
        length = _IMAGE_SIDE if len(tensor.shape) > 3 else _LENGTH
        shape = [n if n >= 0 else length if axis else 1 for axis, n in enumerate(tensor.shape)]
        described = json.dumps({"name": tensor.name, "datatype": tensor.datatype, "shape": shape})
        text += f'{", " if index else ""}{described[:-1]}, "data": ['
        if count := math.prod(shape):
            value = _value(tensor)
            yield text, 1
            yield f"{value},", count - 1
            text = value
        text += "]}"
    yield text + "]}", 1


def _value(tensor: TensorMetadata) -> str:
    if tensor.datatype == "BOOL":
        return "true"
    # Wide integers are ids, and every table has a row 0; but a mask of zeros hides everything.
    is_id = tensor.datatype in ("INT32", "INT64") and "mask" not in tensor.name.lower()
    return "0" if is_id else "1"
