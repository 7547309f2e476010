"""A checkpoint's picked layers as a float chain that computes what the model does."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest

from sparse8.advice import option, warn
from sparse8.errors import FormatError, ParameterError, StateError, blaming, shown
from sparse8.formats.checkpoints.adjacent_modules import AdjacentModules, Step
from sparse8.formats.checkpoints.batch_norm import BatchNorm
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.checkpoints.linear_layer import read_layer
from sparse8.formats.checkpoints.picking import resolve, resolve_ignored
from sparse8.formats.contents import as_run, unstated_activation
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

_IN_CODE = "that is in the model's code"


def find_layers(
    checkpoint: Checkpoint,
    names: Sequence[str],
    activations: Sequence[str] = (),
    transposed: bool | None = None,
    bias: Array | None = None,
    ignored: Collection[str] = (),
    norm_eps: float | None = None,
) -> list[FloatLayer]:
    """The named layers as a chain; with no names, the whole model.

    `transposed` says that weights are stored `[in, out]`; with None, the file must tell.
    `bias` stands in for the file's own. `ignored` names modules and tensors to leave out.
    `norm_eps` serves the batch norms whose own the file doesn't record.
    """
    if norm_eps is not None and not 0 <= norm_eps < math.inf:
        raise ParameterError(
            f"{option('norm_eps')} is {norm_eps}; it must be 0 or more, and finite"
        )
    picks = resolve(checkpoint, names, activations)
    if checkpoint.is_lone_shard and len(picks) > 1:
        raise FormatError(
            "the file is one shard, and what runs between these layers may be in another; "
            "put the other shards and their index beside it"
        )
    ignored = resolve_ignored(checkpoint, ignored, picks)
    if bias is not None and len(picks) > 1:
        raise ParameterError(
            f"{option('bias')} is given for {len(picks)} layers; it can go with only one"
        )
    parts: list[FloatLayer | BatchNorm] = []
    for pick in picks:
        with blaming(f"layer {shown(pick.name)}"):
            if pick.module and not pick.key:
                parts.append(BatchNorm.read(checkpoint, pick.module, norm_eps))
            else:
                parts.append(read_layer(checkpoint, pick, transposed, bias, ignored))
    _check_widths([part for part in parts if isinstance(part, FloatLayer)])

    around = AdjacentModules(checkpoint, picks, ignored)
    with blaming(f"layer {shown(picks[0].name)}"):
        steps: list[FloatLayer | BatchNorm | Step] = [*around.ahead(picks[0], not names)]
    is_under_code = not names and any(pick.module and pick.module.is_under_code for pick in picks)
    is_unsure = is_under_code and not picks[-1].activation
    for pick, part, following in zip_longest(picks, parts, picks[1:]):
        width = part.out_features if isinstance(part, FloatLayer) else len(part.gain)
        with blaming(f"layer {shown(pick.name)}"):
            if following is None:
                steps += part, *around.behind(pick, not names, width)
                continue
            between, is_open = around.between(pick, following, width)
            if (is_open or is_under_code) and not pick.activation:
                raise unstated_activation(pick.name, following.name, _IN_CODE)
        steps += part, *between
        is_unsure |= is_open
    layers = _folded(checkpoint, steps, norm_eps)
    if is_unsure:
        chain = as_run([layer.name for layer in layers], [layer.activation for layer in layers])
        warn(
            "the model's code may run more than these layers, such as a residual sum. "
            f"The result computes exactly: {chain}"
        )
    return layers


def _check_widths(layers: Sequence[FloatLayer]) -> None:
    for before, after in pairwise(layers):
        if after.in_features != before.out_features:
            raise StateError(
                f"{shown(after.name)} takes {after.in_features} features; to follow "
                f"{shown(before.name)} in a chain it must take {before.out_features}"
            )


def _folded(
    checkpoint: Checkpoint, steps: Sequence[FloatLayer | BatchNorm | Step], eps: float | None
) -> list[FloatLayer]:
    """A norm folds into the layer before it or, past an activation, into the one after."""
    layers: list[FloatLayer] = []
    waiting: list[BatchNorm] = []
    for step in steps:
        can_extend = layers and layers[-1].activation == NONE
        if isinstance(step, FloatLayer):
            while waiting:
                step = waiting.pop().before(step)
            layers.append(step)
        elif isinstance(step, str):
            if step != NONE and not can_extend:
                raise FormatError(f"{step} must follow a linear layer that has no other activation")
            if step != NONE:
                layers[-1] = replace(layers[-1], activation=step)
        else:
            norm = step if isinstance(step, BatchNorm) else BatchNorm.read(checkpoint, step, eps)
            if can_extend:
                layers[-1] = norm.after(layers[-1])
            else:
                waiting.append(norm)
    if waiting:
        raise FormatError(
            f"the batch norm {shown(waiting[0].name)} follows the last activation, "
            "so no layer can absorb it; pick the layers without it"
        )
    return layers
