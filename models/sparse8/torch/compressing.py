"""Compresses a module's linear layers, by way of its traced graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparse8.advice import recorded_warnings
from sparse8.compression import FloatModel, Options, Pipeline, Samples, report
from sparse8.compression.calibration.padding import Arrays
from sparse8.compression.float_graph import FloatGraph, of_trace
from sparse8.errors import FormatError, ParameterError, Sparse8Error, TensorError, shown
from sparse8.runtime import SparseLinear
from sparse8.spec import values
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.metadata import Metadata
from sparse8.torch.forward_call import ForwardCall
from sparse8.torch.layer_marking import Marked, marked_trace, results
from sparse8.torch.modules import (
    METADATA_ATTRIBUTE,
    Linear,
    copy_with,
    float_tensors,
    is_plain_linear,
    require_module,
)
from sparse8.torch.tracing import is_close

#: No more of `samples` is read than this.
_MOST_CALLS, _MOST_BYTES = 20_000, 2**30
_TRIED_SHAPES, _TRIED_SAMPLES = 5, 8


def compress(
    module: nn.Module,
    samples: Iterable[Any],
    sparsity: float | Sequence[float] | None = None,
    recover: float = 0,
    *,
    min_agreement: float | None = None,
    max_error: float | None = None,
    block: tuple[int, int] | None = None,
    exclude: Sequence[str] = (),
    task: str | None = None,
    target: str | None = None,
) -> nn.Module:
    """A copy of `module` whose linear layers are quantized, pruned if asked, and run by sparse8.

    Each sample is what `module` takes: a tensor, a tuple or a dict of keyword arguments.
    `min_agreement` prunes as far as that agreement with `module` allows. `sparsity` is a share of
    the weights to remove instead, and `recover` the minutes to spend on winning accuracy back.
    """
    require_module(module)
    options = Options.parse(
        sparsity,
        max_error,
        min_agreement,
        recover,
        block,
        exclude=exclude,
        task=task,
        target=target,
    )
    module = copy_with(module, {})
    linears = {name or "linear": it for name, it in module.named_modules() if is_plain_linear(it)}
    for name, linear in linears.items():
        if (dtype := next(linear.parameters()).dtype) != torch.float32:
            raise ParameterError(f"{shown(name)} is {dtype}; call module.float() first")
    call, batches = _read(module, samples)
    has_batch_axis = _has_batch_axis(module, call, batches)
    model = FloatModel.of_graph(_graph(module, linears, call, batches, has_batch_axis))
    _check_trace(module, call, model, batches, has_batch_axis)

    config = getattr(module, "config", None)  # as a transformers model has
    if getattr(config, "problem_type", None) == "multi_label_classification" and not task:
        options = replace(options, task="multi-label")
    if labels := getattr(config, "id2label", None):
        model = replace(model, metadata=Metadata(labels=[str(labels[at]) for at in sorted(labels)]))
    with recorded_warnings() as warnings:
        given = Samples(batches, has_batch_axis=has_batch_axis)
        pipeline = Pipeline(model, given, options, layers_only=True)
        result = pipeline.run()
        accuracy = report.accuracy_of(pipeline, result)

    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in result.fitted.layers.items():
        if quantized := result.layers.get(name):
            packed = SparseLinear(quantized.state)
            replacements[linears[name]] = Linear(packed, smoothing=quantized.smoothing)
        else:
            replacements[linears[name]] = _float_linear(layer)
    fast = copy_with(module, replacements)
    metadata = report.metadata_of(pipeline, result, accuracy, type(module).__name__, None, warnings)
    setattr(fast, METADATA_ATTRIBUTE, {"card": metadata.card, "sparsity": metadata.sparsity})
    return fast


def _float_linear(layer: FloatLayer) -> nn.Linear:
    linear = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, "meta")
    linear.weight = nn.Parameter(torch.tensor(layer.weight), requires_grad=False)
    if layer.bias is not None:
        linear.bias = nn.Parameter(torch.tensor(layer.bias), requires_grad=False)
    return linear


def _read(module: nn.Module, samples: Any) -> tuple[ForwardCall, list[Arrays]]:
    if isinstance(samples, Tensor) and samples.ndim > 1:
        samples = samples.split(64)
    if not isinstance(samples, Iterable) or hasattr(samples, "keys"):
        raise TensorError(f"samples is {shown(samples)}; it must be a list of the module's inputs")
    first, size = None, 0
    tried: set[tuple[Any, ...]] = set()
    batches: list[Arrays] = []
    for sample in samples:
        call = ForwardCall(module, sample)
        first = first or call
        if call.form != first.form:
            raise TensorError(
                f"sample {len(batches)} is {call.form}, but the first is {first.form}; "
                "they may differ only in their tensors' sizes and values"
            )
        shapes = tuple(x.shape[-1:] for x in call.tensors.values() if x.is_floating_point())
        if shapes not in tried and len(tried) < _TRIED_SHAPES:
            tried.add(shapes)
            results(module, call, call.tensors)
        batches.append({name: x.numpy().copy() for name, x in call.tensors.items()})
        for name, x in batches[-1].items():
            if x.dtype.kind == "f":
                values.finite_floats(x, name, TensorError)
            size += x.nbytes
        if len(batches) == _MOST_CALLS or size > _MOST_BYTES:
            break
    if first is None:
        raise TensorError("samples is empty; it must hold some of the module's inputs")
    return first, batches


def _has_batch_axis(module: nn.Module, call: ForwardCall, batches: list[Arrays]) -> bool:
    """Whether axis 0 holds samples that the module treats apart, so that they can be regrouped."""
    if any(len({x.shape[:1] for x in batch.values()}) > 1 for batch in batches):
        return False
    if any(not x.ndim for x in batches[0].values()):
        return False
    largest = max(batches, key=lambda batch: len(next(iter(batch.values()))))
    count = len(next(iter(largest.values())))
    places = np.arange(min(count, _TRIED_SAMPLES) + 1) % count
    try:
        whole, part = (
            results(module, call, _tensors(batch))
            for batch in (largest, {name: x[places] for name, x in largest.items()})
        )
    except TensorError:
        return False
    return all(
        y.shape[:1] == (count,) and is_close(part[name].numpy(), y[places])
        for name, y in whole.items()
    )


def _graph(
    module: nn.Module,
    linears: dict[str, nn.Module],
    call: ForwardCall,
    batches: list[Arrays],
    has_batch_axis: bool,
) -> FloatGraph:
    free = {
        name: {
            axis: f"{name}_{axis}"
            for axis, size in enumerate(x.shape)
            if (has_batch_axis and not axis)
            or any(batch[name].shape[axis] != size for batch in batches)
        }
        for name, x in call.tensors.items()
    }
    marks = {it: Marked(name, *float_tensors(it), it) for name, it in linears.items()}
    layers = {
        name: FloatLayer.parse(*float_tensors(it), NONE, name) for name, it in linears.items()
    }
    graph = of_trace(marked_trace(module, marks, call, free), layers)
    if not graph.layers:
        raise ParameterError("the module has no torch.nn.Linear that runs in a call")
    return graph


def _tensors(batch: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x) for name, x in batch.items()}


def _check_trace(
    module: nn.Module,
    call: ForwardCall,
    model: FloatModel,
    batches: list[Arrays],
    has_batch_axis: bool,
) -> None:
    by_size = sorted(batches, key=lambda batch: sum(x.size for x in batch.values()))
    one = [{name: x[:1] for name, x in by_size[0].items()}] if has_batch_axis else []
    for batch in by_size[0], by_size[-1], *one:
        expected = results(module, call, _tensors(batch))
        try:
            found = model.run(batch)
            is_same = all(is_close(found[name], y) for name, y in expected.items())
        except (Sparse8Error, ValueError, KeyError):
            is_same = False
        if not is_same:
            raise FormatError(
                "the module's trace gives other answers than the module does, as happens when "
                "its code branches on its inputs' sizes or values. Give samples of one shape, or "
                "compress a part of it"
            )
