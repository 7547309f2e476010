"""What each of a model's outputs is for, which decides how agreement is measured on it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from sparse8.compression.calibration.padding import Arrays, Batch
from sparse8.errors import ParameterError, shown
from sparse8.spec.metadata import Metadata

#: Those that a user can state, for a model whose file doesn't.
STATED_TASKS = "classify", "multi-label", "tag", "embed", "other"
SPAN_OUTPUTS = "start_logits", "end_logits"

_SCORES = re.compile("logit|prob|label|class", re.I)
_EMBEDDING = re.compile("embed", re.I)
_OF_TEXT_MODELS = {"encode": "other"}
_SOFTMAX = "Softmax", "LogSoftmax"
_KEEPING_VALUES = "Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Flatten"
_OF_MEASURES = {
    "same_label": "classify",
    "same_label_set": "multi-label",
    "same_tag": "tag",
    "same_neighbours": "embed",
}
#: For each task: how many rows (tokens) are worth judging on, and the fewest and most samples.
_HELD_OUT = {
    "embed": (0, 1000, 1000),
    "tag": (65_536, 200, 5000),
    "other": (32_768, 20, 1000),
}
_HELD_OUT_FOR_LABELS = 131_072, 1000, 5000


@dataclass(frozen=True)
class Task:
    #: By output: one of `STATED_TASKS`, "answer" or "rerank".
    kinds: Mapping[str, str]
    #: A tagger's label for a token that it does not mark. None takes the commonest.
    outside: int | None = None
    #: A reranker's samples come query by query, with this many documents for each.
    documents: int = 0

    def most_held_out(self, rows_a_sample: float) -> int:
        """Enough samples to tell agreement to a point or two."""
        limits = (_HELD_OUT.get(kind, _HELD_OUT_FOR_LABELS) for kind in self.kinds.values())
        return max(min(max(int(rows / rows_a_sample), low), high) for rows, low, high in limits)


def stated_by(metadata: Metadata) -> str | None:
    """The task that a model's file records."""
    if text := metadata.text:
        return "multi-label" if text.is_multi_label else _OF_TEXT_MODELS.get(text.task, text.task)
    report = metadata.card.get("report")
    return _OF_MEASURES.get(str(report.get("measure"))) if isinstance(report, dict) else None


def infer_task(
    batch: Batch,
    outputs: Arrays,
    graph: ModelProto | None,
    stated: str | None,
    labels: Sequence[str] | None,
) -> Task:
    """From the outputs for one batch. Where nothing shows a task, the relative error is judged."""
    operators = {name: _last_operator(graph, name) if graph else "" for name in outputs}
    kinds = {name: _kind(name, outputs, operators[name], batch) for name in outputs}
    if stated and stated != "answer":
        floats = [name for name, y in outputs.items() if y.dtype.kind == "f"]
        main = next(filter(_SCORES.search, floats), floats[0] if floats else next(iter(outputs)))
        if stated == "embed" and (outputs[main].ndim != 2 or not floats):
            raise ParameterError(
                f"the output {shown(main)} has shape {list(outputs[main].shape)}; "
                "an embedder's must be one vector of floats for each sample"
            )
        kinds[main] = stated
    return Task(
        kinds,
        list(labels).index("O") if labels and "O" in labels else None,
    )


def _kind(name: str, outputs: Arrays, operator: str, batch: Batch) -> str:
    y = outputs[name]
    if name in SPAN_OUTPUTS and all(each in outputs for each in SPAN_OUTPUTS):
        return "answer"
    if y.dtype.kind != "f":
        is_by_token = batch.real is not None and y.shape == batch.real.shape
        return "tag" if is_by_token and y.shape[1] > 1 else "classify"
    if y.ndim <= 3 and operator == "Sigmoid":
        return "multi-label"
    if y.ndim in (2, 3) and y.shape[-1] > 1 and (operator in _SOFTMAX or _SCORES.search(name)):
        return "tag" if y.ndim == 3 else "classify"
    return "embed" if y.ndim == 2 and _EMBEDDING.search(name) else "other"


def _last_operator(model: ModelProto, name: str) -> str:
    for node in reversed(model.graph.node):
        if name in node.output:
            if node.op_type not in _KEEPING_VALUES:
                return str(node.op_type)
            name = node.input[0]
    return ""
