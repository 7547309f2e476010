"""Find float layers among a checkpoint's tensors: their names, biases and layout."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise, product

import numpy as np

from sparse8.errors import FormatError, ParameterError, StateError, shown
from sparse8.pruning.float_layer import FloatLayer
from sparse8.spec.values import Array

WEIGHT_ENDINGS = ("weight", "kernel", "weight_orig")
PARAMETRIZED = "parametrizations.weight.original"
MOST_LISTED = 8


def find_layers(
    tensors: Mapping[str, Array],
    names: Sequence[str],
    activations: Sequence[str] = (),
    transposed: bool | None = None,
    bias: Array | None = None,
) -> list[FloatLayer]:
    """The named layers as a chain; with no names, the file's only matrix.

    `transposed` says that weights are stored `[in, out]`; with None, the biases tell.
    `bias` stands in for the file's own.
    """
    keys = [_weight_key(tensors, name) for name in names] or [_only_matrix(tensors)]
    if bias is not None and len(keys) > 1:
        raise ParameterError(f"a bias is given for {len(keys)} layers; it can go with only one")
    layers = []
    for key, activation in zip(keys, _one_each(activations, len(keys)), strict=True):
        weight, own_bias = _in_use(tensors, key), _bias(tensors, key) if bias is None else bias
        flip = transposed
        if flip is None:
            flip = _layout_by_bias(weight, own_bias)
        if flip is None:
            flip = _layout_of_neighbours(tensors, key)
        layers.append(FloatLayer.parse(weight, own_bias, activation, _layer_name(key), flip))
    for before, after in pairwise(layers):
        if after.in_features != before.out_features:
            raise StateError(
                f"{shown(after.name)} takes {after.in_features} features; to follow "
                f"{shown(before.name)} in a chain it must take {before.out_features}"
            )
    return layers


def _layer_name(key: str) -> str:
    """A weight's key without its ending: `ffn.lin1` for `ffn.lin1.weight`."""
    stem, _, ending = key.rpartition(".")
    return stem if stem and ending in WEIGHT_ENDINGS else key


def _weight_key(tensors: Mapping[str, Array], name: str) -> str:
    """A layer is named in full, or by the end of its dotted name where only one ends so."""
    spellings = [*(f"{name}.{ending}" for ending in (*WEIGHT_ENDINGS, PARAMETRIZED)), name]
    endings = tuple(f".{spelling}" for spelling in spellings)
    keys = [key for key in spellings if key in tensors][:1]
    keys = keys or [key for key in tensors if key.endswith(endings)]
    if len(keys) > 1:
        raise ParameterError(
            f"layer {shown(name)} could be any of {_listed(keys)}; give more of its name"
        )
    if not keys:
        known = [_layer_name(key) for key in tensors if not key.endswith("bias")]
        near = _near_matches(name, known)
        hint = f"near matches are {_listed(near)}" if near else f"it has {_listed(known)}"
        raise ParameterError(f"layer {shown(name)} is not in the file; {hint}")
    return keys[0]


def _near_matches(name: str, known: Sequence[str]) -> list[str]:
    """Compare like with like: as many dotted parts of each known name as `name` has."""
    parts = name.count(".") + 1
    by_tail: dict[str, list[str]] = {}
    for full in known:
        by_tail.setdefault(".".join(full.split(".")[-parts:]).lower(), []).append(full)
    return [full for tail in get_close_matches(name.lower(), by_tail) for full in by_tail[tail]]


def _only_matrix(tensors: Mapping[str, Array]) -> str:
    matrices = [key for key in tensors if not key.endswith("mask") and tensors[key].ndim == 2]
    if not matrices:
        raise FormatError("the file holds no float matrix, so it has no linear layer to compress")
    if len(matrices) > 1:
        raise ParameterError(f"no layer is named; the file has {_listed(matrices)}")
    return matrices[0]


def _listed(keys: Iterable[str]) -> str:
    names = [shown(_layer_name(key)) for key in keys]
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return (", ".join(names[:MOST_LISTED]) or "no float tensors") + more


def _in_use(tensors: Mapping[str, Array], key: str) -> Array:
    """`torch.nn.utils.prune` saves a weight or a bias unpruned, beside its mask."""
    if key.endswith(PARAMETRIZED):
        raise FormatError(
            f"{shown(key)} is not the weight that the model uses; before saving, call the "
            "sparsifier's squash_mask(), or torch.nn.utils.parametrize.remove_parametrizations"
        )
    tensor = tensors[key]
    if not key.endswith(("weight_orig", "bias_orig")):
        return tensor
    mask_key = key.removesuffix("orig") + "mask"
    mask = tensors.get(mask_key)
    if mask is None or mask.shape != tensor.shape:
        raise FormatError(f"{shown(key)} needs {shown(mask_key)}, of the same shape, beside it")
    return np.asarray(tensor * mask)


def _bias(tensors: Mapping[str, Array], key: str) -> Array | None:
    for ending, bias in product(WEIGHT_ENDINGS, ("bias", "bias_orig")):
        if key.endswith(ending) and (name := key.removesuffix(ending) + bias) in tensors:
            return _in_use(tensors, name)
    return None


def _layout_by_bias(weight: Array, bias: Array | None) -> bool | None:
    """Whether `weight` is stored `[in, out]`; None if its shape and its bias's don't tell."""
    if bias is None or weight.ndim != 2 or weight.shape[0] == weight.shape[1]:
        return None
    return bool(bias.shape == weight.shape[1:])


def _layout_of_neighbours(tensors: Mapping[str, Array], key: str) -> bool:
    """The layout of the nearest layer that shows its own, else `[out, in]`.

    Only layers of the same top-level module count: a head need not be stored as its body is.
    """
    related = sorted(name for name in tensors if _top_module(name) == _top_module(key))
    places = {name: place for place, name in enumerate(related)}
    for other in sorted(places, key=lambda name: abs(places[name] - places[key])):
        if (bias := _bias(tensors, other)) is not None:
            flip = _layout_by_bias(tensors[other], bias)
            if flip is not None:
                return flip
    return False


def _top_module(key: str) -> list[str]:
    return _layer_name(key).split(".")[:-1][:1]


def _one_each(activations: Sequence[str], layers: int) -> list[str]:
    """A lone activation goes between the layers of a chain, or after a single layer."""
    if len(activations) == layers:
        return list(activations)
    if len(activations) <= 1:
        return [*(activations or ["none"])] * (layers - 1) + ["none"]
    raise ParameterError(
        f"activation is given {len(activations)} times for {layers} layers; "
        "give it once, or once for each layer"
    )
