"""Calls on text models, with no I/O. A long list goes in several requests, to one version."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sparse8_client.endpoints import ApiRequest, T, Version, model_path
from sparse8_client.errors import ClientError

Floats: TypeAlias = NDArray[np.float32]
Entities: TypeAlias = list[list[dict[str, Any]]]
#: A request this large is far below a server's limits, and takes it seconds and not minutes.
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 2**21


@dataclass
class TextRequests(Generic[T]):
    """Send each of `requests()` in turn, and then take `result()`."""

    name: str
    version: Version
    route: str
    #: The body's field that holds the texts, and its other fields.
    key: str
    options: Mapping[str, Any]
    samples: list[Any]
    #: From an answer's JSON to a row for each text, and from all rows to the result.
    rows_of: Callable[[Any], list[Any]]
    finish: Callable[[list[Any]], T]
    _rows: list[Any] = field(default_factory=list)

    def requests(self) -> Iterator[ApiRequest[None]]:
        for part in _parts(self.samples):
            try:
                body = json.dumps({self.key: part, **self.options}, default=_plain).encode()
            except TypeError as cause:
                raise ClientError(f"the request cannot be sent as JSON: {cause}") from None
            path = model_path(self.name, self.version) + self.route
            headers = {"Content-Type": "application/json"}
            yield ApiRequest("POST", path, self._take, headers=headers, body=body)

    def _take(self, headers: Mapping[str, str], body: bytearray) -> None:
        self._rows += self.rows_of(json.loads(body))
        self.version = headers["x-model-version"]

    def result(self) -> T:
        return self.finish(self._rows)


def embed(
    name: str,
    version: Version,
    texts: Iterable[str],
    prompt_name: str | None,
    dimensions: int | None,
    truncate: bool,
    normalize: bool | None,
) -> TextRequests[Floats]:
    options = {
        "prompt_name": prompt_name,
        "dimensions": dimensions,
        "truncate": truncate,
        "normalize": dimensions is not None if normalize is None else normalize,
    }
    samples = _listed(texts, "texts")
    return TextRequests(
        name, version, "/embed", "inputs", options, samples, lambda it: list(_floats(it)), _floats
    )


def rerank(
    name: str,
    version: Version,
    query: str,
    documents: Iterable[str],
    raw_scores: bool,
    truncate: bool,
) -> TextRequests[Floats]:
    def in_order(ranked: Any) -> list[float]:
        return [each["score"] for each in sorted(ranked, key=lambda each: each["index"])]

    options = {"query": query, "raw_scores": raw_scores, "truncate": truncate}
    samples = _listed(documents, "documents")
    return TextRequests(name, version, "/rerank", "texts", options, samples, in_order, _floats)


def classify(
    name: str,
    version: Version,
    texts: Iterable[str | Sequence[str]],
    raw_scores: bool,
    truncate: bool,
) -> TextRequests[Floats]:
    def scores(answer: Any) -> list[list[float]]:
        return [[each["score"] for each in labels] for labels in answer]

    options = {"raw_scores": raw_scores, "truncate": truncate, "sort": False}
    samples = [it if isinstance(it, list | tuple) else [it] for it in _listed(texts, "texts")]
    return TextRequests(name, version, "/predict", "inputs", options, samples, scores, _floats)


def tag(
    name: str, version: Version, texts: Iterable[str], truncate: bool
) -> TextRequests[Entities]:
    samples = _listed(texts, "texts")
    return TextRequests(
        name, version, "/tag", "inputs", {"truncate": truncate}, samples, list, list
    )


def _floats(rows: list[Any]) -> Floats:
    return np.array(rows, np.float32)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _listed(texts: Any, argument: str) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        problem = f"is of type {type(texts).__name__}; it must be a list of strings"
        raise ClientError.about(argument, problem)
    return list(texts)


def _parts(samples: list[Any]) -> Iterator[list[Any]]:
    """At least one, so that the server refuses an empty list as it does for any caller."""
    part: list[Any] = []
    characters = 0
    for sample in samples:
        if len(part) == _TEXTS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield part
            part, characters = [], 0
        part.append(sample)
        texts = sample if isinstance(sample, list | tuple) else [sample]
        characters += sum(len(text) for text in texts if isinstance(text, str))
    yield part
