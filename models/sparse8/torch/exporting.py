"""From a module that holds our layers to a file that runs without PyTorch."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.ao.nn import quantized

from sparse8 import formats
from sparse8.advice import warn
from sparse8.compression.evaluate.evaluator import runner_of
from sparse8.compression.float_graph import of_trace
from sparse8.compression.quantize.assembly import assembled
from sparse8.compression.quantize.smoothing import Quantized
from sparse8.errors import FormatError, ParameterError, Sparse8Error
from sparse8.formats.weights import qparams_fields
from sparse8.graph import Graph, Node, passes
from sparse8.runtime import build
from sparse8.spec import Metadata, ModelState
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import DOMAIN, NetworkState, layer_node
from sparse8.spec.parameters import QParams
from sparse8.torch.forward_call import ForwardCall
from sparse8.torch.layer_marking import Marked, marked_trace, padded, results
from sparse8.torch.modules import METADATA_ATTRIBUTE, Linear, copy_with, require_module
from sparse8.torch.tracing import is_close

_AXES = "batch", "sequence"
#: The runtimes differ in the last bit, and a few values then round to another 8-bit step.
_TOLERANCE = 0.05


def export(module: nn.Module, example: Any, path: str | PathLike[str]) -> None:
    """Write what `compress` or `convert` gave, for `sparse8.load` and the server.

    `example` is what `module` takes. The batch size and the sequence length stay free, if the
    file gives the module's answers at other sizes too.
    """
    require_module(module)
    formats.format_of(path)
    module = copy_with(module, {})
    layers = {name or "linear": it for name, it in module.named_modules() if isinstance(it, Linear)}
    if not layers:
        raise ParameterError(
            "the module has no layer of sparse8's; give it to sparse8.torch.compress or "
            "sparse8.torch.convert first"
        )
    call = ForwardCall(module, example)
    input_qparams = _input_qparams(module, layers, call)
    # A trace has only floats. Quantized tensors' scales and zero points move into our nodes.
    stubs = (
        x for x in module.modules() if isinstance(x, quantized.Quantize | quantized.DeQuantize)
    )
    replacements: dict[nn.Module, nn.Module] = {stub: nn.Identity() for stub in stubs}
    for name, layer in layers.items():
        plain = Linear(layer.layer)
        replacements[layer] = Marked(name, plain.weight, plain.bias, layer)

    wanted = _free_axes(call.tensors, len(_AXES))
    for count in reversed(range(len(_AXES) + 1)):
        free = _free_axes(call.tensors, count)
        if count < len(_AXES) and free == _free_axes(call.tensors, count + 1):
            continue
        state = _state_of(marked_trace(module, replacements, call, free), layers, input_qparams)
        trials = call.tensors, padded(_resized(call.tensors, free))
        if all(_gives_the_same(state, module, call, tensors) for tensors in trials):
            if free != wanted:
                warn(f"the file takes only the example's {' and '.join(_AXES[count:])} size")
            return formats.write_file(state.replace(metadata=_metadata(module)), path)
    raise FormatError(
        "the module's trace gives other answers than the module does, as happens when its code "
        "branches on its inputs' values, or leaves PyTorch's operators"
    )


def _metadata(module: nn.Module) -> Metadata:
    """That of the one part that `compress` made, which the module may wrap."""
    found = [fields for x in module.modules() if (fields := vars(x).get(METADATA_ATTRIBUTE))]
    return Metadata.parse(found[0] if len(found) == 1 else {})


def _input_qparams(
    module: nn.Module, layers: Mapping[str, Linear], call: ForwardCall
) -> dict[Linear, QParams]:
    qparams: dict[Linear, QParams] = {}

    def note(layer: Linear, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].is_quantized:
            qparams[layer] = inputs[0].q_scale(), inputs[0].q_zero_point()

    hooks = [layer.register_forward_pre_hook(note) for layer in layers.values()]
    found = results(module, call, call.tensors)
    if any(x.is_quantized for x in (*call.tensors.values(), *found.values())):
        raise ParameterError(
            "the module takes or gives a quantized tensor; to be exported it must start with its "
            "Quantize module and end with its DeQuantize"
        )
    for hook in hooks:
        hook.remove()
    return qparams


def _free_axes(tensors: Mapping[str, Tensor], count: int) -> dict[str, dict[int, str]]:
    """Axis 0 is the batch. Axis 1 is the sequence of ids or a mask, and of rank-3 floats."""
    names: dict[tuple[int, int], str] = {}
    free: dict[str, dict[int, str]] = {}
    for name, x in tensors.items():
        has_features = x.is_floating_point() and "mask" not in name
        axes = 1 if x.ndim > 3 else min(x.ndim - has_features, len(_AXES))
        free[name] = {}
        for axis in range(min(axes, count)):
            is_first = _AXES[axis] not in names.values()
            label = _AXES[axis] if is_first else f"{name}_{_AXES[axis]}"
            free[name][axis] = names.setdefault((axis, x.shape[axis]), label)
    return free


def _resized(
    tensors: Mapping[str, Tensor], free: Mapping[str, Mapping[int, str]]
) -> dict[str, Tensor]:
    """With one sample more, and one token fewer or, for very few, one more."""
    found = dict(tensors)
    for name, axes in free.items():
        for axis in axes:
            size = found[name].shape[axis]
            places = torch.arange(size - 1 if axis and size > 2 else size + 1) % size
            found[name] = found[name].index_select(axis, places)
    return found


def _state_of(
    model: onnx.ModelProto, layers: Mapping[str, Linear], input_qparams: Mapping[Linear, QParams]
) -> ModelState:
    graph, used = Graph(model), {}
    passes.eliminate_dead_nodes(graph)
    static: dict[Node, list[Node]] = {}
    for node in (each for each in graph.nodes if each.proto.domain == DOMAIN):
        name, x, y = node.attribute("layer", b"").decode(), node.inputs[0], node.writes[0]
        layer = layers[name]
        used[name] = layer.state
        if layer.output_qparams:
            fields = qparams_fields("input", input_qparams[layer])
            fields |= qparams_fields("output", layer.output_qparams)
            scale, zero_point = layer.output_qparams
            graph.constants.arrays[f"{y}:scale"] = np.array(scale, np.float32)
            graph.constants.arrays[f"{y}:zero_point"] = np.array(zero_point, np.uint8)
            static[node] = [
                Node(layer_node(name, x, f"{y}:uint8", output_datatype="UINT8", **fields)),
                Node.new("DequantizeLinear", [f"{y}:uint8", f"{y}:scale", f"{y}:zero_point"], y),
            ]
    if static:
        graph.replace_nodes(static)
        found: ModelState = NetworkState(graph.to_model(), used, "row")
    else:
        shapes = {name: FloatLayer.parse(layers[name].weight, None, NONE, name) for name in used}
        quantized_layers = {name: Quantized(state) for name, state in used.items()}
        found = assembled(of_trace(model, shapes), quantized_layers, {})
    # PyTorch's dynamic layers quantize the whole tensor at once.
    if isinstance(found, NetworkState) and not any(x.dynamic for x in found.layers.values()):
        return found.replace(dynamic="tensor")
    return found


def _gives_the_same(
    state: ModelState, module: nn.Module, call: ForwardCall, tensors: Mapping[str, Tensor]
) -> bool:
    # The exporter drops the inputs that have no effect.
    names = [x.name for x in state.inputs] if isinstance(state, NetworkState) else tensors
    run = runner_of(build(state))
    try:
        expected = results(module, call, tensors).values()
        found = run({name: tensors[name].numpy() for name in names}).values()
    except Sparse8Error:
        return False
    return all(is_close(y, wanted, _TOLERANCE) for y, wanted in zip(found, expected, strict=True))
