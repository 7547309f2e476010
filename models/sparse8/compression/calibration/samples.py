"""A user's samples, as they were read and as a model takes them."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import orjson
from onnx import ModelProto

from sparse8.advice import option
from sparse8.compression.calibration import holdout, texts
from sparse8.compression.calibration.dataset import MOST_SAMPLES, Dataset
from sparse8.compression.calibration.holdout import Split
from sparse8.compression.calibration.padding import Arrays, Batch, Runner
from sparse8.compression.calibration.texts import Text
from sparse8.compression.evaluate.tasks import Task, infer_task, stated_by
from sparse8.errors import TensorError
from sparse8.spec import values
from sparse8.spec.metadata import Metadata
from sparse8.spec.network import TensorSpec

#: Only distillation has a use for more texts than these.
_MOST_TEXTS = 10_000


@dataclass(frozen=True)
class Samples:
    """Texts, or groups of arrays by input name."""

    groups: Sequence[Arrays] = ()
    texts: Sequence[Text] = ()
    #: False if each group is one call, and not samples along axis 0.
    has_batch_axis: bool = True

    def summary(self) -> dict[str, object]:
        """Their count and a hash of them, for the model card."""
        digest, count = hashlib.sha256(orjson.dumps(self.texts)), len(self.texts)
        for group in self.groups:
            count += len(next(iter(group.values()))) if self.has_batch_axis else 1
            for x in group.values():
                digest.update(f"{x.dtype}{x.shape}".encode())
                digest.update(np.ascontiguousarray(x).data)
        return {"count": count, "sha256": digest.hexdigest()}


@dataclass(frozen=True)
class Interface:
    """What it takes to give samples to a model, and to tell what its outputs are for."""

    inputs: Sequence[TensorSpec]
    run: Runner
    #: Raises if the arrays are not valid inputs, whatever their count of samples.
    check: Callable[[Arrays], object]
    metadata: Metadata
    graph: ModelProto | None
    tokenize: texts.Tokenize | None
    is_chain: bool

    def dataset(self, samples: Samples) -> Dataset:
        if samples.texts:
            assert self.tokenize and self.metadata.text
            pads = self.metadata.text.ignores_padding
            return texts.dataset_of(samples.texts, self.tokenize, self.inputs, pads)
        if self.is_chain:
            groups = [self._as_rows(group) for group in samples.groups]
            return Dataset.of_arrays(groups, self.inputs, self.check, self.run)
        if not samples.has_batch_axis:
            return Dataset.of_calls(samples.groups, self.inputs)
        return Dataset.of_arrays(samples.groups, self.inputs, self.check, self.run)

    def task(self, example: Batch, stated: str | None) -> Task:
        stated = stated or stated_by(self.metadata)
        labels = self.metadata.text.labels if self.metadata.text else self.metadata.labels
        # Without texts, a reranker's queries can't be set against other documents.
        kind = "other" if stated == "rerank" else stated
        return infer_task(example, self.run(example), self.graph, kind, labels)

    def ranks(self, samples: Samples, stated: str | None) -> bool:
        is_reranker = (stated or stated_by(self.metadata)) == "rerank"
        return is_reranker and bool(samples.texts) and len(samples.texts[0]) == 2

    def _as_rows(self, group: Arrays) -> Arrays:
        (given,), (spec,) = group.values(), self.inputs
        assert spec.shape
        x, features = (
            values.finite_floats(given, option("calibration"), TensorError),
            spec.shape[-1],
        )
        if x.shape[-1:] != (features,):
            raise TensorError(
                f"{option('calibration')} has shape {list(x.shape)}; it must be "
                f"[rows, {features}], the first layer's inputs. Weights that are stored [in, out] "
                "must be read transposed"
            )
        return {spec.name: x.reshape(-1, x.shape[-1])}


def ranking_task(task: Task, documents: int) -> Task:
    return replace(task, kinds=dict.fromkeys(task.kinds, "rerank"), documents=documents)


def prepare(
    model: Interface,
    samples: Samples,
    stated_task: str | None,
    rows_in: Callable[[Batch], int],
    fit_rows: float,
) -> tuple[Split, Task]:
    """`fit_rows` is how many rows the fit can use: any number, if it is infinite."""
    if samples.texts:
        most = MOST_SAMPLES if math.isinf(fit_rows) else _MOST_TEXTS
        samples = Samples(texts=texts.distinct(samples.texts, most))
        holdout.require_samples(len(samples.texts))
    ranked: list[Text] = []
    if model.ranks(samples, stated_task):
        ranked, documents, rest = texts.rankings(samples.texts, holdout.LEAST_SHARE)
        samples = Samples(texts=rest)
    dataset = model.dataset(samples)
    if samples.texts:
        dataset = dataset.distinct()  # texts may differ only in case, or past their cut
    if not len(dataset):
        holdout.require_samples(0)
    example = dataset.example()
    task = model.task(example, stated_task)
    rows_a_number = rows_in(example) / len(example.places) / dataset.sizes[0]
    if ranked:
        held_out = model.dataset(Samples(texts=ranked))
        fit, held = (x.batches(np.arange(len(x)), rows_a_number) for x in (dataset, held_out))
        return Split(fit, held), ranking_task(task, documents)
    most_held_out = task.most_held_out(rows_a_number * dataset.sizes.mean())
    return holdout.split(dataset, rows_a_number, fit_rows, most_held_out), task
