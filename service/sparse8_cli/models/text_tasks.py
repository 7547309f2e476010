"""Runs a file's texts through a local or served text model, a part at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from sparse8.advice import option
from sparse8.errors import ParameterError, blaming, shown
from sparse8_cli.models.targets import LocalModel, ServedModel
from sparse8_cli.terminal import progress_bar

Target = LocalModel | ServedModel
#: The options that each task takes, beside `truncate`.
_OPTIONS = {
    "embed": ("prompt_name", "dimensions"),
    "rerank": ("query", "raw_scores"),
    "classify": ("raw_scores",),
    "tag": (),
}
_TEXTS_AT_ONCE = 256


def task_and_labels(target: Target, name: str) -> tuple[str, Sequence[str]]:
    if isinstance(target, ServedModel):
        task, labels = target.metadata.get("task"), target.labels
    else:
        task, labels = getattr(target.model, "task", None), getattr(target.model, "labels", ())
    if task is None:
        raise ParameterError(
            f"{shown(name)} carries no tokenizer, so it takes no {option('text')}; "
            "compress it from its Hugging Face folder or hub id"
        )
    if task not in _OPTIONS:
        raise ParameterError(
            f"{shown(name)} gives only tensors; {option('text')} needs an embedder, a reranker, "
            "a classifier or a tagger"
        )
    return task, labels if task == "classify" else ()


def check_options(task: str, given: dict[str, Any]) -> None:
    for name in given.keys() - {"truncate", *_OPTIONS[task]}:
        raise ParameterError(f"{option(name)} has no effect on a model whose task is {task}")


def run_texts(
    target: Target, task: str, samples: Sequence[tuple[str, ...]], options: dict[str, Any]
) -> Any:
    """What the task's method gives for all of the samples. A reranker's are pairs."""
    from rich.progress import MofNCompleteColumn, TimeRemainingColumn

    method: Callable[..., Any]
    if isinstance(target, ServedModel):
        method = partial(getattr(target.client, task), target.name, version=target.version)
    else:
        method = getattr(target.model, task)
    results: list[Any] = []
    with progress_bar(MofNCompleteColumn(), TimeRemainingColumn()) as bar:
        row = bar.add_task("Texts", total=len(samples))
        for query, texts in _parts(task, samples):
            with blaming(f"in the {len(texts)} texts from number {len(results) + 1}"):
                results.extend(method(*query, texts, **options))
            bar.advance(row, len(texts))
    return results if task == "tag" else np.array(results)


def _parts(
    task: str, samples: Sequence[tuple[str, ...]]
) -> list[tuple[tuple[str, ...], list[Any]]]:
    """The arguments of each call: a reranker's query or nothing, and some texts."""
    parts = []
    for query, group in groupby(samples, lambda sample: sample[:1] if task == "rerank" else ()):
        texts = [sample if task == "classify" else sample[-1] for sample in group]
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        parts += [(query, texts[start : start + _TEXTS_AT_ONCE]) for start in starts]
    return parts
