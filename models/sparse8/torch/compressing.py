"""Prunes a module's linear layers, by way of its traced graph."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparse8.advice import warn
from sparse8.compression.calibration.samples import Batch, split_batches
from sparse8.compression.chain import DEFAULT_SPARSITY, check_sparsity
from sparse8.compression.evaluate.agreement import agreement
from sparse8.compression.float_graph.graph import FloatGraph
from sparse8.compression.float_graph.program import Program
from sparse8.compression.float_graph.rewriting import layer_name, with_activations
from sparse8.compression.pruner import Pruner, check_minutes
from sparse8.compression.quantize.quantizing import plainly
from sparse8.errors import FormatError, ParameterError, Sparse8Error, TensorError, shown
from sparse8.runtime.layer import SparseLinear
from sparse8.spec import values
from sparse8.spec.activations import NONE
from sparse8.spec.dense import block_shape
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import DOMAIN
from sparse8.torch.calls import Call
from sparse8.torch.marking import Marked, marked_trace, results
from sparse8.torch.modules import Linear, copy_with, float_tensors, is_plain_linear, require_module
from sparse8.torch.tracing import is_close

#: No more of `samples` is read than this.
_MOST_SAMPLES, _MOST_BYTES = 20_000, 2**30
_ROWS_A_BATCH, _PARTS = 64, 5


def compress(
    module: nn.Module,
    samples: Iterable[Any],
    sparsity: float = DEFAULT_SPARSITY,
    recover: float = 0,
    *,
    block: tuple[int, int] | None = None,
) -> nn.Module:
    """A copy of `module` whose linear layers are pruned, quantized and run by sparse8.

    Each sample is what `module` takes: a tensor, a tuple or a dict of keyword arguments.
    `sparsity` is the share of weights removed over all pruned layers together, and `recover` the
    minutes to spend on winning accuracy back. A `Sparse8Warning` says if the result is poor.
    """
    require_module(module)
    sparsity, minutes = check_sparsity(sparsity), check_minutes(recover)
    block = None if block is None else block_shape(block)
    module = copy_with(module, {})
    linears = {name or "linear": it for name, it in module.named_modules() if is_plain_linear(it)}
    for name, linear in linears.items():
        if (dtype := _float_type(linear)) != torch.float32:
            raise ParameterError(f"{shown(name)} is {dtype}; call module.float() first")
    call, batches = _read(module, samples)
    graph, shared = _graph(module, linears, call, batches)
    program = Program(graph)
    _check_trace(module, call, graph, program, batches)

    parts = split_batches(batches)
    pruner = Pruner(graph, program, parts, block, lambda doing, share: None, prunes=sparsity > 0)
    layers = pruner.quantized(pruner.recovered(pruner.at(sparsity), minutes))
    replacements: dict[nn.Module, nn.Module] = {
        linears[name]: Linear(SparseLinear(each.state), levelling=each.levelling)
        for name, each in layers.items()
    }
    for name in shared:
        replacements[linears[name]] = Linear(SparseLinear(plainly(_layer(name, linears), None)))
    fast = copy_with(module, replacements)
    _warn_if_poor(module, fast, call, parts.held_out)
    return fast


def _float_type(linear: nn.Module) -> torch.dtype:
    return next(linear.parameters()).dtype


def _read(module: nn.Module, samples: Any) -> tuple[Call, list[Batch]]:
    if isinstance(samples, Tensor) and samples.ndim > 1:
        samples = samples.split(_ROWS_A_BATCH)
    if not isinstance(samples, Iterable) or hasattr(samples, "keys"):
        raise TensorError(f"samples is {shown(samples)}; it must be a list of the module's inputs")
    first, size = None, 0
    tried: set[tuple[Any, ...]] = set()
    batches: list[Batch] = []
    for sample in samples:
        call = Call(module, sample)
        first = first or call
        if call.form != first.form:
            raise TensorError(
                f"sample {len(batches)} is {call.form}, but the first is {first.form}; "
                "they may differ only in their tensors' sizes and values"
            )
        shapes = tuple(x.shape[-1:] for x in call.tensors.values() if x.is_floating_point())
        if shapes not in tried and len(tried) < _PARTS:
            tried.add(shapes)
            results(module, call, call.tensors)
        batches.append({name: x.numpy().copy() for name, x in call.tensors.items()})
        for name, x in batches[-1].items():
            if x.dtype.kind == "f":
                values.finite_floats(x, name, TensorError)
            size += x.nbytes
        if len(batches) == _MOST_SAMPLES or size > _MOST_BYTES:
            break
    if first is None:
        raise TensorError("samples is empty; it must hold some of the module's inputs")
    return first, batches if len(batches) >= _PARTS else _cut(batches)


def _cut(batches: list[Batch]) -> list[Batch]:
    """A few large batches become more, so that some can be held out."""
    parts = []
    for batch in batches:
        counts = {len(x) if x.ndim > 1 else 0 for x in batch.values()}
        count = counts.pop() if len(counts) == 1 else 0
        step = min(-(-count // _PARTS), _ROWS_A_BATCH) or 1
        cuts = (slice(start, start + step) for start in range(0, count, step))
        parts += [{name: x[cut] for name, x in batch.items()} for cut in cuts] or [batch]
    if len(parts) < 2:
        raise TensorError(
            "there is 1 sample; at least 2 are needed, and several hundred are better"
        )
    return parts


def _layer(name: str, linears: dict[str, nn.Module]) -> FloatLayer:
    return FloatLayer.parse(*float_tensors(linears[name]), NONE, name)


def _graph(
    module: nn.Module, linears: dict[str, nn.Module], call: Call, batches: list[Batch]
) -> tuple[FloatGraph, list[str]]:
    """And the layers that run more than once, which are only quantized."""
    free = {
        name: {
            axis: f"{name}_{axis}"
            for axis, size in enumerate(x.shape)
            if any(batch[name].shape[axis] != size for batch in batches)
        }
        for name, x in call.tensors.items()
    }

    def trace(names: Iterable[str]) -> tuple[Any, Counter[str]]:
        marks = {linears[n]: Marked(n, *float_tensors(linears[n]), linears[n]) for n in names}
        model = marked_trace(module, marks, call, free)
        return model, Counter(layer_name(x) for x in model.graph.node if x.domain == DOMAIN)

    model, uses = trace(linears)
    if shared := [name for name, count in uses.items() if count > 1]:
        warn(
            f"{len(shared)} layers, such as {shown(shared[0])}, run more than once, and stay dense"
        )
        model, uses = trace(name for name in linears if name not in shared)
    if not uses:
        raise ParameterError("the module has no torch.nn.Linear that runs once in a call")
    return FloatGraph(with_activations(model), {n: _layer(n, linears) for n in uses}), shared


def _tensors(batch: Batch) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x) for name, x in batch.items()}


def _check_trace(
    module: nn.Module, call: Call, graph: FloatGraph, program: Program, batches: list[Batch]
) -> None:
    by_size = sorted(batches, key=lambda batch: sum(x.size for x in batch.values()))
    for batch in by_size[0], by_size[-1]:
        expected = results(module, call, _tensors(batch))
        try:
            found = program.run(graph.layers, batch, list(expected))
            is_same = all(is_close(found[name], y) for name, y in expected.items())
        except (Sparse8Error, ValueError, KeyError):
            is_same = False
        if not is_same:
            raise FormatError(
                "the module's trace gives other answers than the module does, as happens when "
                "its code branches on its inputs' sizes or values. Give samples of one shape, or "
                "compress a part of it"
            )


def _warn_if_poor(module: nn.Module, fast: nn.Module, call: Call, batches: Sequence[Batch]) -> None:
    found, exact = (
        [results(m, call, _tensors(batch)) for batch in batches] for m in (fast, module)
    )
    for name in exact[0]:
        ours, theirs = ([each[name].numpy() for each in side] for side in (found, exact))
        if (result := agreement(name, ours, theirs, batches)).is_poor:
            warn(
                f"the result is poor: on held-out samples, {shown(name)} has {result}. "
                "Lower sparsity, give more samples, or set recover"
            )
