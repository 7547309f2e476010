"""A quantized PyTorch model's modules as layers: their qparams, and what runs around them."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from sparse8.errors import FormatError
from sparse8.formats.contents import Contents, Entry
from sparse8.formats.pytorch import between_layers
from sparse8.formats.pytorch.archive import Archive
from sparse8.formats.pytorch.module_tree import Module
from sparse8.formats.pytorch.packed_linear import PackedLinear, qparams_of
from sparse8.spec.state import LayerState


class QuantizedModel:
    def __init__(self, archive: Archive, modules: Sequence[Module]) -> None:
        self._archive = archive
        self._by_path = {module.path: module for module in modules}
        self._working = between_layers.working(modules)
        self._positions = {m.path or "0": at for at, m in enumerate(self._working) if m.packed}
        if len(self._positions) < sum(bool(module.packed) for module in modules):
            raise FormatError("two of the file's layers have the same path")
        self._quantizers = _quantizers(self._working)

    def contents(self) -> Contents:
        whole = self._as_chain()
        return Contents(self.entries(), None if whole else _obstacle(self._working), whole=whole)

    def entries(self, unseen: str | None = None) -> dict[str, Entry]:
        entries = {}
        for name, position in self._positions.items():
            module = self._working[position]
            quantizer = self._quantizers.get(module)
            qparams = (
                qparams_of(quantizer) if quantizer else _fx_input_qparams(self._by_path, module)
            )
            layer = PackedLinear(self._archive, module, module.packed or (), qparams)
            before = partial(self._decode_before, layer, position)
            entries[name] = Entry(layer.shape, layer.decode, before, unseen or _unseen(module))
        return entries

    def _as_chain(self) -> list[str] | None:
        """The picks that give the whole model, if a `Sequential` shows all that it runs."""
        first, last = self._working[0], self._working[-1]
        if not all(between_layers.in_turn(first, m) and not _unseen(m) for m in self._working):
            return None
        steps = [module for module in self._working if not _is_quantize(module)]
        if _is_quantize(last) or not steps[0].packed:
            return None
        picks: list[str] = []
        for before, module in pairwise([first, *steps]):
            activation = between_layers.activation_of(module)
            if module.packed:
                picks.append(module.path)
            elif not activation or not before.packed or before.is_fused:
                return None
            elif module is last:
                picks[-1] += f":{activation}"
        return picks

    def _decode_before(
        self, layer: PackedLinear, position: int, following: str, is_stated: bool
    ) -> LayerState:
        state, next_position = layer.decode(), self._positions[following]
        after = self._working[next_position]
        if after in self._quantizers:
            # The tensor is quantized afresh, with the next layer's input qparams.
            state = state.replace(output_scale=None, output_zero_point=None)
        between = [m for m in self._working[position + 1 : next_position] if not _is_quantize(m)]
        are_in_turn = between_layers.in_turn(layer.module, after)
        if is_stated or any(module.packed for module in between):
            for module in between if are_in_turn else ():
                if module.packed or between_layers.is_foreign(module):
                    raise between_layers.cannot_run(module, following)
            return state
        activation = between_layers.activation_among(between, are_in_turn, following, None)
        if activation and state.activation not in (None, activation):
            raise between_layers.cannot_run(between[0], following)
        return state.replace(activation=activation) if activation else state


def _unseen(module: Module) -> str | None:
    if module.is_under_code:
        return "the code of a forward, a hook or an FX graph is not read"
    if not module.kind:
        return "a state dict records no classes and no code" if module.tensor_names else None
    if module.packed and not module.is_torchs:
        return f"the code of {module.label} is not read"
    if module.packed and ".dynamic." not in module.kind and not qparams_of(module):
        return "a traced module keeps its output scales in its code"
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


def _is_quantize(module: Module) -> bool:
    if module.kind:
        return module.class_name == "Quantize"
    # In a state dict, other modules keep their qparams at rank 0, and Quantize at rank 1.
    shapes = {name: tensor.shape for name, tensor in module.tensors.items()}
    return shapes == {"scale": (1,), "zero_point": (1,)} and not module.packed


def _fx_input_qparams(by_path: Mapping[str, Module], module: Module) -> tuple[Any, Any] | None:
    """FX graph mode has no Quantize module; it keeps the qparams in the graph's root."""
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
