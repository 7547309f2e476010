"""What compression cost and what it bought, as JSON values: the report and the model card."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sparse8
from sparse8.advice import option, warn
from sparse8.compression.calibration.padding import Batch
from sparse8.compression.calibration.samples import Samples
from sparse8.compression.calibration.texts import stand_ins
from sparse8.compression.evaluate import baselines
from sparse8.compression.evaluate.wording import agreement_fields, sentence
from sparse8.compression.model_agreement import compare
from sparse8.compression.options import DEFAULT_FLOOR
from sparse8.compression.pipeline import Pipeline
from sparse8.compression.result import Result
from sparse8.errors import TensorError
from sparse8.spec.metadata import Metadata

Report = dict[str, Any]

_ROUGH = 0.15
_SWEPT = 0, 0.3, 0.5, 0.7, 0.8, 0.9


def accuracy_of(pipeline: Pipeline, result: Result) -> Report:
    """The part that is the same on any machine. It warns if a result that has no floor is poor."""
    split, options = pipeline.split, pipeline.options
    if options.floor is None and result.agreement.agreement < DEFAULT_FLOOR:
        warn(f"the result is poor: {sentence(result.agreement)}. {_advice(pipeline, result)}")
    if pipeline.samples and result.agreement.uncertainty > _ROUGH:
        warn("the samples are too few to measure the agreement well; check the result on more")
    distilled, cascade = result.distilled, result.cascade
    return {
        **agreement_fields(result.agreement),
        "floor": options.floor,
        "judged_on": split.origin,
        "calibration_samples": split.fit.sample_count if pipeline.samples else 0,
        "held_out_samples": split.held_out.sample_count if pipeline.samples else 0,
        "kind": result.state.kind,
        "pruned": result.is_pruned,
        "sparsity": result.sparsity,
        "float_layers": list(result.precision.float_layers),
        "int8_attention": bool(result.state.metadata.int8_attention),
        "cascade": cascade and {"least_margin": cascade.least_margin, "close_calls": cascade.share},
        "other_text": _on_other_text(pipeline, result),
        "recovery": distilled
        and {
            "steps": distilled.steps,
            "interrupted": distilled.interrupted,
            "error_before": distilled.before**0.5,
            "error_after": distilled.best**0.5,
        },
    }


def _on_other_text(pipeline: Pipeline, result: Result) -> Report | None:
    """Pruning keeps what the samples use, so other kinds of text can fare much worse."""
    if not (result.is_pruned and pipeline.samples and pipeline.samples.texts):
        return None
    texts = Samples(texts=stand_ins(pairs=len(pipeline.samples.texts[0]) == 2))
    exact = pipeline.model.interface
    ours = replace(exact, run=pipeline.runner(result.state))

    def progress(_: str, share: float) -> None:
        pipeline.progress("Comparing on text of another kind", share)

    try:
        return compare(exact, ours, (texts, texts), pipeline.options.task, progress)
    except TensorError as error:  # the result still holds for the user's own texts
        warn(f"the agreement on text of another kind is absent: {error}")
        return None


def _advice(pipeline: Pipeline, result: Result) -> str:
    if not pipeline.samples:
        return f"Give real inputs with {option('calibration')}"
    if not result.is_pruned:
        return f"Without {option('sparsity')}, the layers that 8 bits harm stay in float"
    return f"{option('min_agreement')} finds how far this model can be pruned"


def metadata_of(
    pipeline: Pipeline,
    result: Result,
    report: Report,
    source: str,
    revision: str | None,
    warnings: Sequence[str],
    reading_options: Report | None = None,
) -> Metadata:
    """The model's metadata, with its card. `source` must be a name, and no local path."""
    card = {
        "source": source,
        "revision": revision,
        "options": pipeline.options.given() | (reading_options or {}),
        "samples": pipeline.samples.summary() if pipeline.samples else {"count": 0, "sha256": None},
        "report": report,
        "warnings": list(warnings),
        "release": sparse8.__version__,
    }
    fields = result.state.metadata.to_fields() | {"card": card, "sparsity": result.sparsity}
    return pipeline.model.metadata.model_copy(update=fields)


def layers_of(pipeline: Pipeline, result: Result) -> list[Report]:
    counted, found = pipeline.counted, []
    for name, original in pipeline.model.graph.layers.items():
        quantized, fitted = result.layers.get(name), result.fitted.layers[name]
        found.append(
            {
                "name": name,
                "out_features": fitted.out_features,
                "in_features": fitted.in_features,
                "float_shape": original.weight.shape,
                "activation": pipeline.model.program.sites[name].activation,
                "quantized": quantized is not None,
                "block": quantized and quantized.state.block,
                "sparsity": quantized.state.sparsity if quantized else 0,
                "counted": name in counted,
                "smoothed": bool(quantized and quantized.smoothing),
                "transposed": original.transposed,
                "bias": original.bias is not None,
                "folded": original.folded,
            }
        )
    return found


class Peers:
    """Sets results beside ONNX Runtime's float model and its int8."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        pipeline.progress("Quantizing with ONNX Runtime, to compare", 0)
        pipeline.model.free_memory()
        model = pipeline.model.to_onnx()
        self._baselines = baselines.Baselines(model) if model else None

    def int8(self) -> Report | None:
        if not self._baselines or not (model := self._baselines.int8):
            return None
        self._pipeline.model.free_memory()
        found = self._pipeline.evaluator.agreement(
            model, "Comparing ONNX Runtime's int8 with the float model"
        )
        model.close()
        return agreement_fields(found) | {"bytes": model.nbytes}

    def speeds(self, result: Result) -> list[Report]:
        """On one sample of the usual length, and on its batch. A cascade's is the mean."""
        if not self._baselines:
            return []
        self._pipeline.progress("Timing", 0)
        self._pipeline.model.free_memory()
        cascade = result.cascade
        models = (cascade.pruned, cascade.unpruned) if cascade else (result,)
        runs, speeds = [self._pipeline.runner(each.state) for each in models], []
        batches = self._timed_batches()
        for batch, times in zip(batches, self._baselines.time(runs, batches), strict=True):
            (first, *second), in_float, in_int8 = times
            speeds.append(
                {
                    "shape": next(iter(batch.values())).shape,
                    "ours": first + (cascade.work * second[0] if cascade else 0),
                    "close_call": first + second[0] if cascade else None,
                    "onnxruntime_float": in_float,
                    "onnxruntime_int8": in_int8,
                }
            )
        return speeds

    def sweep(self) -> list[Report]:
        """Agreement and speed at several sparsities, with no distillation."""
        points = []
        for sparsity in _SWEPT:
            result = self._pipeline.at([sparsity])
            fields = agreement_fields(result.agreement)
            points.append({"sparsity": sparsity, **fields, "speed": self.speeds(result)})
        return points

    def _timed_batches(self) -> list[Batch]:
        held_out = self._pipeline.split.held_out
        dataset = held_out.dataset
        usual = sorted(held_out, key=lambda x: (dataset.sizes[x.places[0]], len(x.places)))
        batch = usual[len(usual) // 2]
        one = dataset.example(batch.places[0])
        return [batch] if len(one.places) == len(batch.places) else [one, batch]
