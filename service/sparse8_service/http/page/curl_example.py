"""A curl command that calls a model as it stands."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence

from sparse8_service.registry.example_inputs import Shapes, example_value
from sparse8_service.registry.signature import TensorMetadata

# Past this the shell writes the values: a command's argument may have only 128 KB.
_WRITTEN_OUT = 4096
_QUESTION = "Where is Lisbon?"
#: By a text model's task, its route and a body.
_TEXT_CALLS = {
    "embed": ("embed", {"inputs": [_QUESTION]}),
    "rerank": ("rerank", {"query": _QUESTION, "texts": ["Cats sleep.", "It is in Portugal."]}),
    "classify": ("predict", {"inputs": "A fine film."}),
    "tag": ("tag", {"inputs": _QUESTION}),
}


def text_command(model_url: str, task: str | None, needs_key: bool) -> str | None:
    """None unless the task has a route that takes text."""
    if task not in _TEXT_CALLS:
        return None
    route, body = _TEXT_CALLS[task]
    return f"{_curl(f'{model_url}/{route}', needs_key)} \\\n  -d {shlex.quote(json.dumps(body))}"


def tensor_command(
    model_url: str, inputs: Sequence[TensorMetadata], shapes: Shapes, needs_key: bool
) -> str:
    curl = _curl(f"{model_url}/infer", needs_key)
    parts = list(_body(inputs, shapes))
    if sum(times for _, times in parts) <= _WRITTEN_OUT:
        return f"{curl} \\\n  -d {shlex.quote(''.join(text * times for text, times in parts))}"
    steps = (
        f"printf %s {shlex.quote(text)}" if times == 1 else f"yes {text} | head -n {times}"
        for text, times in parts
        if times
    )
    return "{ " + "\n  ".join(steps) + f"\n}} | {curl} --data-binary @-"


def _curl(url: str, needs_key: bool) -> str:
    """The URL is always in quotes, since the page's script may replace a part of it."""
    quoted = url.replace("'", "%27")
    return f"curl '{quoted}'" + ' -H "Authorization: Bearer $SPARSE8_API_KEY"' * needs_key


def _body(inputs: Sequence[TensorMetadata], shapes: Shapes) -> Iterator[tuple[str, int]]:
    """Pieces of JSON, each with the number of times that it is repeated."""
    text = '{"inputs": ['
    for index, tensor in enumerate(inputs):
        shape = shapes[tensor.name]
        described = json.dumps({"name": tensor.name, "datatype": tensor.datatype, "shape": shape})
        text += f'{", " if index else ""}{described[:-1]}, "data": ['
        if count := math.prod(shape):
            value = "true" if tensor.datatype == "BOOL" else str(example_value(tensor))
            yield text, 1
            yield f"{value},", count - 1
            text = value
        text += "]}"
    yield text + "]}", 1
