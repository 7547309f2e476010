"""One linear layer from a checkpoint: its weight, bias and layout, with no tensor left over."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from sparse8.advice import option
from sparse8.errors import FormatError, ParameterError
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.checkpoints.effective_weights import EffectiveWeights
from sparse8.formats.checkpoints.picking import Pick, is_ignored, listed
from sparse8.formats.pytorch.module_tree import Module, join
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.parameters import QParams, given_qparams
from sparse8.spec.values import Array

# GPT-2 stores these [in, out], and other models store the same names [out, in].
_GPT_NAMES = (".c_attn", ".c_proj", ".c_fc", ".q_attn")
_WIDENING = (".c_attn", ".c_fc")
_COMPANIONS = r"[._](?:mask|scales?|zero_point|orig|[guv])"
_LINEAR_CLASSES = "Linear", "NonDynamicallyQuantizableLinear", "Embedding"
_BIAS_NAMES = {"weight|kernel": "bias", "coef": "intercept", r"^[wW](?=[\d_]|$)": "b"}


def read_layer(
    checkpoint: Checkpoint,
    pick: Pick,
    transposed: bool | None,
    bias: Array | None,
    ignored: Collection[str],
) -> FloatLayer:
    assert pick.key
    parameters = EffectiveWeights(checkpoint.tensors)
    weight = parameters.read(pick.key)
    grid = parameters.grid
    if bias_key := _bias_key(parameters, pick.key):
        own_bias = None if is_ignored(bias_key, ignored) else parameters.read(bias_key)
        bias = own_bias if bias is None else bias
    input_qparams = _input_qparams(checkpoint, parameters, pick.module) if grid else None
    _refuse_leftovers(checkpoint, pick, parameters.used, ignored)
    if transposed is None:
        transposed = not grid and _is_transposed(checkpoint, pick, weight.shape, bias)
    layer = FloatLayer.parse(weight, bias, NONE, pick.name, transposed)
    if bias is None and not bias_key:
        _refuse_missing_bias(checkpoint, pick, layer.out_features, ignored)
    return replace(layer, grid=None if transposed else grid, input_qparams=input_qparams)


def _bias_key(parameters: EffectiveWeights, key: str) -> str | None:
    owner, _, name = key.rpartition(".")
    keys = [join(owner, re.sub(word, bias, name)) for word, bias in _BIAS_NAMES.items()]
    keys += f"{key}.bias", f"{key}_bias"
    return next((other for other in keys if other != key and parameters.has(other)), None)


def _refuse_missing_bias(
    checkpoint: Checkpoint, pick: Pick, width: int, ignored: Collection[str]
) -> None:
    """A vector beside the layer may be its bias by another name, as `arr_1` is beside `arr_0`."""
    parameters = EffectiveWeights(checkpoint.tensors)
    taken = {_bias_key(parameters, key) for key in checkpoint.layers.values()} | {pick.key}
    strays = [
        key
        for key, tensor in checkpoint.tensors.items()
        if tensor.shape in ((width,), (1, width))
        and tensor.is_float
        and key.rpartition(".")[0] == pick.name.rpartition(".")[0]
        and key not in taken
        and not is_ignored(key, ignored)
    ]
    if strays:
        raise FormatError(
            f"it has no bias by name, though {listed(strays)} would fit. If it has one, give it "
            f"as a .npy with {option('bias')}; if not, give {option('ignore', strays[0])}"
        )
    own_bias = f"{pick.name}.bias"
    if checkpoint.is_lone_shard and not is_ignored(own_bias, ignored):
        raise FormatError(
            "the file is one shard, and the layer's bias may be in another. Put the other shards "
            f"and their index beside it or, if there is no bias, give {option('ignore', own_bias)}"
        )


def _input_qparams(
    checkpoint: Checkpoint, parameters: EffectiveWeights, module: Module | None
) -> QParams | None:
    """compressed-tensors keeps that of an int8 input, where it is static."""
    keys = [join(module.path, f"input_{name}") for name in ("scale", "zero_point") if module]
    if not keys or keys[0] not in checkpoint.tensors:
        return None
    parameters.used.update(keys)
    zero_point = checkpoint.tensors[keys[1]].read() if keys[1] in checkpoint.tensors else 0
    return given_qparams(checkpoint.tensors[keys[0]].read(), zero_point, np.int8, "input_")


def _refuse_leftovers(
    checkpoint: Checkpoint, pick: Pick, used: Collection[str], ignored: Collection[str]
) -> None:
    assert pick.key
    if pick.module:
        under = re.escape(f"{pick.module.path}." if pick.module.path else "") + ".*"
    else:
        under = re.escape(pick.key) + _COMPANIONS
    unused = [key for key in checkpoint.tensors if re.fullmatch(under, key) and key not in used]
    # A second parametrization changes the weight, though it may hold no tensor.
    owner, dot, name = pick.key.rpartition(".")
    stacked = {f"{owner}{dot}parametrizations.{each}.1" for each in (name, "bias")}
    unused += [module.path for module in checkpoint.modules if module.path in stacked]
    if unused := [key for key in unused if not is_ignored(key, ignored)]:
        raise FormatError(
            f"it also has {listed(unused)}, which may change what it computes. Merge that into "
            f"its weight and bias before saving, or, if it has no effect, give {option('ignore')} "
            "with each name"
        )


def _is_transposed(
    checkpoint: Checkpoint, pick: Pick, shape: tuple[int, ...], bias: Array | None
) -> bool:
    """Whether the weight is stored `[in, out]`."""
    assert pick.key
    ask = (
        f"{option('transposed', False)} if it computes x @ weight.T + bias, "
        f"or {option('transposed', True)} for x @ weight + bias"
    )
    if (module := pick.module) and module.kind:
        if module.kind.startswith("transformers.") and module.class_name == "Conv1D":
            return True
        if module.is_torchs and module.class_name in _LINEAR_CLASSES:
            return False
        raise FormatError(f"{module.label} runs code or a hook that is not in the file; give {ask}")
    layout = _layout_by_bias(shape, None if bias is None else bias.shape)
    if layout is None:
        layout = _layout_of_neighbours(checkpoint, pick.name)
    if layout is not None:
        return layout
    is_square = len(shape) == 2 and shape[0] == shape[1]
    is_kernel = pick.key.endswith(("kernel", "kernel:0"))  # as Keras and Flax name theirs
    is_pytorchs = pick.key.endswith("weight") and not _has_gpt_name(pick.name)
    if is_square and (checkpoint.is_bare_matrix or not (is_kernel or is_pytorchs)):
        raise ParameterError(f"the file doesn't show how this square weight is stored; give {ask}")
    return is_kernel


def _layout_by_bias(weight: tuple[int, ...], bias: tuple[int, ...] | None) -> bool | None:
    if bias is None or len(weight) != 2 or weight[0] == weight[1]:
        return None
    return bias == weight[1:]


def _layout_of_neighbours(checkpoint: Checkpoint, name: str) -> bool | None:
    """That of the nearest layer of the same family that shows its own."""
    related = sorted({name, *(n for n in checkpoint.layers if _family(n) == _family(name))})
    places = {other: place for place, other in enumerate(related)}
    parameters = EffectiveWeights(checkpoint.tensors)
    for other in sorted(related, key=lambda other: abs(places[other] - places[name])):
        key = checkpoint.layers.get(other)
        if not key:
            continue
        shape, bias_key = parameters.describe(key)[0], _bias_key(parameters, key)
        layout = _layout_by_bias(shape, parameters.describe(bias_key)[0] if bias_key else None)
        if layout is not None:
            return layout
        if f".{other}".endswith(_WIDENING) and len(shape) == 2 and shape[0] != shape[1]:
            return shape[0] < shape[1]
    return None


def _family(name: str) -> tuple[list[str], bool]:
    """A head need not be stored as its body is."""
    return name.split(".")[:-1][:1], _has_gpt_name(name)


def _has_gpt_name(name: str) -> bool:
    return f".{name}".endswith(_GPT_NAMES)
