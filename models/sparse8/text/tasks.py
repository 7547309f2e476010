"""What each task asks of a network, and how it reads the outputs.

The library runs a `TextCall`'s batches in turn, and the service hands them to its scheduler.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from sparse8.errors import ParameterError, StateError, TensorError, shown
from sparse8.spec import values
from sparse8.spec.text import TOKEN_INPUTS, ScoreActivation, Side, TextSettings
from sparse8.spec.values import Array
from sparse8.text.batching import batches_by_length, padded
from sparse8.text.entities import Entity, find_entities
from sparse8.text.tokenizer import Sample, TextTokenizer, Tokens

if TYPE_CHECKING:
    from sparse8.spec.network import TensorSpec

T = TypeVar("T")
Tensors = dict[str, Array]
_KINDS = {
    "embed": "an embedder",
    "rerank": "a reranker",
    "classify": "a classifier",
    "tag": "a tagger",
    "answer": "a question answerer",
    "encode": "a bare encoder with no pooling",
}
#: The tasks whose outputs have a row for each token.
_PER_TOKEN = "tag", "answer", "encode"


@dataclass(frozen=True)
class TextCall(Generic[T]):
    """Tokenized texts, ready to run."""

    tasks: "TextTasks"
    samples: list[Tokens]
    #: The indices of each batch's samples.
    batches: list[list[int]]
    #: From each output's rows, one for each sample in order, to the answer.
    read: Callable[[dict[str, list[Array]]], T]

    @property
    def token_count(self) -> int:
        return sum(len(sample.ids) for sample in self.samples)

    @property
    def truncated_count(self) -> int:
        return sum(sample.is_truncated for sample in self.samples)

    def inputs(self) -> Iterator[Tensors]:
        """Those of each batch."""
        for batch in self.batches:
            samples = [self.samples[index] for index in batch]
            yield padded(samples, self.tasks.input_names, self.tasks.settings)

    def answer(self, outputs: Iterable[Tensors]) -> T:
        """From the network's outputs for each batch."""
        rows: dict[str, list[Any]] = {
            it.name: [None] * len(self.samples) for it in self.tasks.outputs
        }
        is_per_token = self.tasks.settings.task in _PER_TOKEN
        for batch, tensors in zip(self.batches, outputs, strict=True):
            lengths = [len(self.samples[index].ids) for index in batch]
            leading = (len(batch), max(lengths)) if is_per_token else (len(batch),)
            for spec in self.tasks.outputs:
                output = tensors[spec.name]
                if output.shape != (*leading, *(spec.shape or ())[len(leading) :]):
                    raise TensorError(
                        f"the model gives {shown(spec.name)} the shape {list(output.shape)}, "
                        "which is not the one that it declares"
                    )
                for index, length, row in zip(batch, lengths, output, strict=True):
                    rows[spec.name][index] = row[:length] if is_per_token else row
        return self.read(rows)


class TextTasks:
    def __init__(
        self,
        settings: TextSettings,
        inputs: Sequence["TensorSpec"],
        outputs: Sequence["TensorSpec"],
        skips_padding: bool,
    ) -> None:
        self._skips_padding = skips_padding
        _check_interface(settings, inputs, outputs)
        self.settings, self.outputs = settings, outputs
        self.input_names = [spec.name for spec in inputs]
        self._tokenizer = None if settings.tokenizer is None else TextTokenizer(settings)

    @property
    def tokenizer(self) -> TextTokenizer:
        if self._tokenizer is None:
            raise ParameterError(
                "the model takes only tensors, because its tokenizer runs only in Python; "
                "tokenize the texts with transformers"
            )
        return self._tokenizer

    def embed(
        self,
        texts: Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = True,
        side: Side | None = None,
    ) -> TextCall[Array]:
        self.require("embed")
        if dimensions is not None:
            width = (self.outputs[0].shape or ())[-1] or 0
            dimensions = values.integer(dimensions, "dimensions", 1, width, ParameterError)
        if normalize is None:
            normalize = dimensions is not None
        values.boolean(normalize, "normalize", ParameterError)

        def read(rows: dict[str, list[Array]]) -> Array:
            vectors = np.ascontiguousarray(self._stacked(rows)[:, :dimensions])
            if normalize:
                vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
            return vectors

        return self._call(_strings(texts, "texts"), read, prompt_name, truncate, side)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        raw_scores: bool = False,
        truncate: bool = True,
        side: Side | None = None,
    ) -> TextCall[Array]:
        self.require("rerank")
        if not isinstance(query, str):
            raise TensorError(f"the query is of type {type(query).__name__}; it must be a string")
        pairs = [(query, document) for document in _strings(documents, "documents")]
        activation = self._activation(raw_scores)
        return self._call(
            pairs,
            lambda rows: activated(self._stacked(rows), activation)[:, 0],
            None,
            truncate,
            side,
        )

    def classify(
        self,
        texts: Iterable[Sample],
        raw_scores: bool = False,
        truncate: bool = True,
        side: Side | None = None,
    ) -> TextCall[Array]:
        self.require("classify")
        samples, activation = _listed(texts, "texts"), self._activation(raw_scores)
        return self._call(
            samples, lambda rows: activated(self._stacked(rows), activation), None, truncate, side
        )

    def tag(
        self, texts: Iterable[str], truncate: bool = True, side: Side | None = None
    ) -> TextCall[list[list[Entity]]]:
        self.require("tag")
        strings, settings = _strings(texts, "texts"), self.settings

        def read(rows: dict[str, list[Array]]) -> list[list[Entity]]:
            scores = (activated(it, settings.activation) for it in rows[self.outputs[0].name])
            return [
                find_entities(text, self.settings.prompt(None), tokens, each, settings.labels)
                for text, tokens, each in zip(strings, call.samples, scores, strict=True)
            ]

        call = self._call(strings, read, None, truncate, side, with_spans=True)
        return call

    def tensors(
        self, texts: Iterable[Sample], prompt_name: str | None = None, truncate: bool = True
    ) -> TextCall[Tensors]:
        """The network's own outputs, whatever its task. Rows of tokens end in zeros."""

        def read(rows: dict[str, list[Array]]) -> Tensors:
            return {name: _stacked_with_zeros(each) for name, each in rows.items()}

        return self._call(_listed(texts, "texts"), read, prompt_name, truncate, None)

    def require(self, task: str) -> None:
        own = self.settings.task
        if own != task:
            has_method = own in ("embed", "rerank", "classify", "tag")
            raise ParameterError(
                f"the model is {_KINDS[own]}, so it cannot {task}; "
                + (f"its task is {own}" if has_method else "it gives only tensors")
            )

    def _activation(self, raw_scores: bool) -> ScoreActivation:
        is_raw = values.boolean(raw_scores, "raw_scores", ParameterError)
        return "identity" if is_raw else self.settings.activation

    def _stacked(self, rows: dict[str, list[Array]]) -> Array:
        return np.array(rows[self.outputs[0].name], np.float32)

    def _call(
        self,
        samples: Sequence[Sample],
        read: Callable[[dict[str, list[Array]]], T],
        prompt_name: str | None,
        truncate: bool,
        side: Side | None,
        with_spans: bool = False,
    ) -> TextCall[T]:
        values.boolean(truncate, "truncate", ParameterError)
        prompt = self.settings.prompt(prompt_name)
        encoded = self.tokenizer.encode(
            samples, prompt, truncate=truncate, side=side, with_spans=with_spans
        )
        batches = batches_by_length(encoded, self.settings, self._skips_padding)
        return TextCall(self, encoded, list(batches), read)


def activated(logits: Array, activation: ScoreActivation) -> Array:
    """Scores, from logits along the last axis."""
    if activation == "softmax":
        logits = np.exp(logits - logits.max(-1, keepdims=True))
        logits /= logits.sum(-1, keepdims=True)
    elif activation == "sigmoid":
        logits = np.exp(-np.logaddexp(0, -logits))
    elif activation == "tanh":
        logits = np.tanh(logits)
    return logits


def _stacked_with_zeros(rows: list[Array]) -> Array:
    stacked = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for place, row in zip(stacked, rows, strict=True):
        place[: len(row)] = row
    return stacked


def _listed(texts: Any, field: str) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise TensorError(
            f"{field} is of type {type(texts).__name__}; it must be a list of strings"
        )
    if not (listed := list(texts)):
        raise TensorError(f"{field} is empty; it must hold at least one text")
    return listed


def _strings(texts: Any, field: str) -> list[str]:
    listed = _listed(texts, field)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise TensorError(
                f"{field}[{index}] is of type {type(text).__name__}; it must be a string"
            )
    return listed


def _check_interface(
    settings: TextSettings, inputs: Sequence["TensorSpec"], outputs: Sequence["TensorSpec"]
) -> None:
    """The settings and the graph both come from a file, which need not have matched them."""
    names = {spec.name for spec in inputs}
    if "input_ids" not in names or names - set(TOKEN_INPUTS):
        raise StateError(
            f"a text model's inputs are {shown(sorted(names))}; they must be input_ids, and any of "
            f"{', '.join(TOKEN_INPUTS[1:])}"
        )
    free = 2 if settings.task in _PER_TOKEN else 1
    for spec in outputs:
        sizes = (spec.shape or ())[free:]
        is_right = len(sizes) == (settings.task != "answer") and all(sizes)
        if settings.labels:
            is_right = sizes == (len(settings.labels),)
        if not is_right or spec.dtype != np.float32:
            raise StateError(
                f"the output {shown(spec.name)} is {spec.dtype} of shape {shown(spec.shape)}, "
                f"which does not fit {_KINDS[settings.task]} with {len(settings.labels)} labels"
            )
