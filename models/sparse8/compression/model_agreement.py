"""Any two models on any samples, by the measures that judge a compressed one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sparse8.compression.calibration import texts
from sparse8.compression.calibration.padding import Arrays, Runner
from sparse8.compression.calibration.samples import Interface, Samples, ranking_task
from sparse8.compression.evaluate.agreement import collect, measure
from sparse8.compression.evaluate.evaluator import runner_of
from sparse8.compression.evaluate.tasks import stated_by
from sparse8.compression.evaluate.wording import agreement_fields
from sparse8.compression.progress import Progress, ticker
from sparse8.errors import ParameterError, TensorError, shown
from sparse8.runtime import Model, Network
from sparse8.spec.network import TensorSpec

#: Finding neighbours takes memory with the square of the samples.
MOST_COMPARED = 5000


def interface_of(model: Model | Network) -> Interface:
    """A compressed model, as `FloatModel.interface` gives a float one."""
    if isinstance(model, Network):
        inputs, graph = model.inputs, model.to_state().model
    else:
        shape = None, model.in_features
        inputs, graph = (TensorSpec("input", np.dtype(np.float32), shape, ("rows", None)),), None
    return Interface(
        inputs=inputs,
        run=runner_of(model),
        check=_type_check(inputs),
        metadata=model.metadata,
        graph=graph,
        tokenize=getattr(model, "tokens", None),
        is_chain=graph is None,
    )


def _type_check(inputs: tuple[TensorSpec, ...]) -> Runner:
    """The model checks all else when it runs, but by then the samples have been cast."""

    def check(arrays: Arrays) -> Arrays:
        for spec in inputs:
            if spec.dtype.kind != "f" and (found := arrays[spec.name].dtype).kind not in "biu":
                raise TensorError(
                    f"the input {shown(spec.name)} is of type {found}; it must be {spec.dtype}"
                )
        return arrays

    return check


def compare(
    reference: Interface,
    other: Interface,
    samples: tuple[Samples, Samples],
    stated_task: str | None,
    progress: Progress,
) -> dict[str, Any]:
    """How far `other` agrees with `reference`. `samples` are the same ones, as each takes them."""
    recorded = [it for each in (reference, other) if (it := stated_by(each.metadata))]
    if len(set(recorded)) > 1 and not stated_task:
        raise ParameterError(f"the models are for different tasks: {' and '.join(recorded)}")
    stated_task = stated_task or next(iter(recorded), None)
    documents = 0
    if samples[0].texts:
        reference, other = _with_tokenizer(reference, other), _with_tokenizer(other, reference)
        chosen = texts.distinct(samples[0].texts, MOST_COMPARED)
        if reference.ranks(samples[0], stated_task):
            chosen, documents, _ = texts.rankings(chosen, 1)
        samples = Samples(texts=chosen), Samples(texts=chosen)
    datasets = reference.dataset(samples[0]), other.dataset(samples[1])
    if len(datasets[0]) != len(datasets[1]):
        raise TensorError(
            "the models take the samples in different ways, so they can't be compared"
        )
    if len(datasets[0]) < 2:
        raise TensorError(f"there are {len(datasets[0])} distinct samples; at least 2 are needed")
    places = np.random.default_rng(0).permutation(len(datasets[0]))[:MOST_COMPARED]

    task = reference.task(datasets[0].example(), stated_task)
    task = ranking_task(task, documents) if documents else task
    names = _matching_outputs(task.kinds, other.run(datasets[1].example()))
    task = replace(task, kinds={name: task.kinds[name] for name in names})
    outputs = []
    for model, dataset, side in zip((reference, other), datasets, ("first", "second"), strict=True):
        # Numbers stand in for rows, which only the float graph could count.
        batches = dataset.batches(places, 1 / len(model.inputs) if dataset.padding else 1 / 256)
        tick = ticker(progress, f"Running the {side} model", len(batches))
        outputs.append(collect(model.run, batches, tick))
    found = measure(task, {name: outputs[1][its] for name, its in names.items()}, outputs[0])
    return agreement_fields(found) | {"samples": batches.sample_count}


def _with_tokenizer(model: Interface, lender: Interface) -> Interface:
    """A file that carries no tokenizer borrows the other model's, if it takes the same inputs."""
    if model.tokenize:
        return model
    if not lender.tokenize or {x.name for x in model.inputs} != {x.name for x in lender.inputs}:
        raise ParameterError("to be compared on texts, a model needs a tokenizer, and one has none")
    return replace(model, tokenize=lender.tokenize, metadata=lender.metadata)


def _matching_outputs(first: Mapping[str, object], second: Mapping[str, object]) -> dict[str, str]:
    """For each of the first model's outputs that the second has, its name there."""
    if len(first) == len(second) == 1:
        return dict(zip(first, second, strict=True))
    if not (shared := {name: name for name in first if name in second}):
        one, other = (", ".join(map(shown, names)) for names in (first, second))
        raise ParameterError(f"the models have no output in common: {one} against {other}")
    return shared
