"""PyTorch's `.pt` files, read without PyTorch. Nothing that a pickle names is imported or run."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from sparse8.errors import FormatError
from sparse8.formats.contents import COMPRESS_HINT, Contents, Entry, cannot_chain
from sparse8.formats.limits import Limits
from sparse8.formats.pytorch.archive import Archive
from sparse8.formats.pytorch.layers import Layer, pair_of
from sparse8.formats.pytorch.modules import Module, walk
from sparse8.spec.state import LayerState

_IDLE = {"Identity", "Dropout", "DeQuantize", "QuantStub", "DeQuantStub"}


def scan(data: bytes, limits: Limits) -> Contents:
    archive = Archive(data, limits)
    modules = list(walk(archive.load(), archive.most_steps))
    if any(module.packed for module in modules):
        return _contents(archive, modules)
    if archive.has("constants.pkl"):
        constants = list(walk({"constants": archive.load("constants")}, archive.most_steps))
        if any(module.packed for module in constants):
            obstacle = "the module is frozen, so its operators and pairs are only in its code"
            return Contents(_contents(archive, constants).entries, obstacle)
    is_float = any(tensor.is_float for module in modules for tensor in module.tensors.values())
    raise FormatError(
        "the file holds no quantized linear layer"
        + (f". If it is a float model, {COMPRESS_HINT}" if is_float else "")
    )


def _contents(archive: Archive, modules: Sequence[Module]) -> Contents:
    working = [m for m in modules if m.packed or not (m.class_name in _IDLE or _is_container(m))]
    positions = {m.path or "0": index for index, m in enumerate(working) if m.packed}
    if len(positions) < sum(bool(module.packed) for module in working):
        raise FormatError("two of the file's layers have the same path")
    by_path, quantizers = {module.path: module for module in modules}, _quantizers(working)

    def decode_before(layer: Layer, index: int, following: str, is_stated: bool) -> LayerState:
        state, last = layer.decode(), positions[following]
        if working[last] in quantizers:
            # The tensor is quantized afresh, with the next layer's input pair.
            state = state.replace(output_scale=None, output_zero_point=None)
        return state if is_stated else _with_activation(state, working[index : last + 1])

    entries = {}
    for name, index in positions.items():
        module = working[index]
        quantizer = quantizers.get(module)
        pair = pair_of(quantizer) if quantizer else _fx_input_pair(by_path, module)
        layer = Layer(archive, module, module.packed or (), pair)
        before = partial(decode_before, layer, index)
        entries[name] = Entry(layer.shape, layer.decode, before, _unseen(modules, module))
    return Contents(entries, _obstacle(working))


def _unseen(modules: Sequence[Module], layer: Module) -> str | None:
    if not layer.kind:
        return "a state dict records no classes and no code" if layer.tensors else None
    if layer.path and layer.sequence != modules[0].path:
        return "the code of the module's forward is not read"
    return None


def _quantizers(modules: Sequence[Module]) -> dict[Module, Module]:
    """The Quantize module that feeds each layer, where the file shows one."""
    layers = [module for module in modules if module.packed]
    quantizers = [module for module in modules if _is_quantize(module)]
    is_alone = len(quantizers) == 1 and not quantizers[0].is_numbered
    if is_alone and len(modules) == 2:
        return {layers[0]: quantizers[0]}
    # Wherever it is declared, a model's only Quantize runs first, so it feeds no later layer.
    fed = set(layers[:1] if is_alone else layers)
    return {m: before for before, m in pairwise(modules) if m in fed and _is_quantize(before)}


def _is_container(module: Module) -> bool:
    return module.has_children and all("_input_" in name for name in module.tensors)


def _is_quantize(module: Module) -> bool:
    if module.kind:
        return module.class_name == "Quantize"
    # In a state dict, other modules keep their pair at rank 0, and Quantize at rank 1.
    shapes = {name: tensor.shape for name, tensor in module.tensors.items()}
    return shapes == {"scale": (1,), "zero_point": (1,)} and not module.packed


def _fx_input_pair(by_path: Mapping[str, Module], module: Module) -> tuple[Any, Any] | None:
    """FX graph mode has no Quantize module; it keeps the pair in the graph's root."""
    parts = module.path.split(".")
    for depth in range(len(parts)):
        root, prefix = by_path.get(".".join(parts[:depth])), "_".join(parts[depth:])
        names = f"{prefix}_input_scale_0", f"{prefix}_input_zero_point_0"
        if root and all(name in root.attributes for name in names):
            return root.attributes[names[0]], root.attributes[names[1]]
    return None


def _obstacle(modules: Sequence[Module]) -> str | None:
    layers = sum(bool(module.packed) for module in modules)
    others = [module for module in modules if not module.packed and not _is_quantize(module)]
    unknown = [module for module in others if not module.kind and not module.tensors]
    if len(unknown) == 1 and any(map(_is_quantize, modules)):
        others.remove(unknown[0])  # a state dict's DeQuantize
    besides = ", ".join(module.label for module in others[:5]) + ", and more" * (len(others) > 5)
    if layers > 1:
        several = f"the file has {layers} linear layers"
        return f"{several}, and also {besides}" if others else several
    return f"besides its linear layer, the file has {besides}" if others else None


def _with_activation(state: LayerState, span: Sequence[Module]) -> LayerState:
    """`span` is the modules from this layer to the next one picked, as they are declared."""
    if len(span) < 3 or any(module.packed for module in span[1:-1]):
        return state
    first, *between, after = span
    # Only a Sequential is known to run its modules in the order of their declaration.
    in_turn = after.sequence is not None and after.sequence == first.sequence
    for module in between:
        if _is_quantize(module):
            continue
        activation = _activation(module)
        if not (activation and in_turn) or state.activation:
            raise cannot_chain(after.path, module.label)
        state = state.replace(activation=activation)
    return state


def _activation(module: Module) -> str | None:
    if "torch.nn.modules.activation." not in module.kind:
        return None
    if module.class_name == "GELU" and module.attributes.get("approximate") == "none":
        return "gelu"
    return "relu" if module.class_name == "ReLU" else None
