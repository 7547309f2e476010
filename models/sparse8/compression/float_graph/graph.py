"""A network whose layers are still float."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto

from sparse8.formats.onnx.writer.emitter import Emitter
from sparse8.graph import Graph, Linear, Node
from sparse8.graph.fusions import fuse_layer_norms
from sparse8.graph.input_rules import InputRules
from sparse8.graph.passes.elimination import is_no_op
from sparse8.spec.activations import NONE
from sparse8.spec.dense import state_from_dense
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import NetworkState, TensorSpec, tensor_spec
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

Layers = dict[str, FloatLayer]
_KEPT_IN_FLOAT = "it was kept in float32 when the model was compressed"


@dataclass(frozen=True, eq=False)
class FloatGraph:
    """Each use of a layer is a `Linear` node, which also names its activation."""

    #: Simplified and typed. Nothing may change it.
    graph: Graph
    layers: Layers
    left_out: Mapping[str, str] = field(default_factory=dict)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(tensor_spec(each, "input") for each in self.graph.header.graph.input)

    @property
    def outputs(self) -> list[str]:
        return self.graph.outputs

    @property
    def linears(self) -> list[Linear]:
        return [node for node in self.graph.nodes if isinstance(node, Linear)]

    @property
    def input_rank(self) -> int | None:
        """As a chain's metadata has it: None for a matrix."""
        rank = len(self.inputs[0].shape or ())
        return None if rank in (0, 2) else rank

    @property
    def is_chain(self) -> bool:
        graph = self.graph
        if len(graph.inputs) != 1 or len(graph.outputs) != 1:
            return False
        name = graph.inputs[0]
        for node in graph.nodes:
            if node.inputs != [name] or not (isinstance(node, Linear) or is_no_op(graph, node)):
                return False
            name = node.writes[0]
        return graph.is_float32(graph.inputs[0])

    def layer_norm_outputs(self) -> set[str]:
        fused = self.graph.copy()
        fuse_layer_norms(fused)
        return {node.writes[0] for node in fused.nodes if node.operator == "sparse8.LayerNorm"}

    def input_rules(self, specs: Sequence[TensorSpec]) -> InputRules:
        return InputRules(specs, self.graph)

    @cached_property
    def model(self) -> ModelProto:
        """As a network stores it. Its outputs declare each size that is known."""
        model = self.graph.to_model()
        for node in model.graph.node:  # exporters leave stack traces, with local paths, in these
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
        for output in model.graph.output:
            _declare_sizes(output, self.graph)
        return model

    def to_state(self, layers: Mapping[str, LayerState]) -> NetworkState:
        return NetworkState(self.model, layers, "row", self.left_out)

    @cached_property
    def outline(self) -> NetworkState:
        """The network with every weight zero."""
        shapes = {name: layer.weight.shape for name, layer in self.layers.items()}
        return self.to_state(
            {
                name: state_from_dense(np.zeros(shape, np.int8), 1.0)
                for name, shape in shapes.items()
            }
        )

    def to_float_model(self) -> ModelProto:
        """With standard operators only."""
        return self.with_float_layers(self.layers).model

    def with_float_layers(self, names: Collection[str]) -> "FloatGraph":
        """To be stored: these layers become standard operators, and are layers no more."""
        graph, written = self.graph.copy(), GraphProto()
        taken = (*graph.inputs, *graph.producers, *graph.constants.stored())
        emitter = Emitter(written, graph.opset, taken, exact=True)
        replacements: dict[Node, list[Node]] = {}
        weights, biases = {}, {}
        for name in names:
            layer = self.layers[name]
            weights[name] = emitter.constant(f"{name}:weight", layer.weight.T)
            if layer.bias is not None:
                biases[name] = emitter.constant(f"{name}:bias", layer.bias)
        for node in (each for each in self.linears if each.layer in weights):
            start, name = len(written.node), node.layer
            y = emitter.node("MatMul", [node.inputs[0], weights[name]], f"{name}:product")
            if name in biases:
                y = emitter.node("Add", [y, biases[name]], f"{name}:biased")
            if node.activation != NONE:
                emitter.activation(node.activation, y, f"{name}:{node.activation}")
            emitter.rename_last(node.writes[0])
            replacements[node] = [Node(proto) for proto in written.node[start:]]
        graph.constants.tensors.update((tensor.name, tensor) for tensor in written.initializer)
        graph.replace_nodes(replacements)
        layers = {name: layer for name, layer in self.layers.items() if name not in weights}
        return FloatGraph(graph, layers, {**self.left_out, **dict.fromkeys(names, _KEPT_IN_FLOAT)})

    def with_smoothing(self, smoothings: Mapping[str, tuple[Array, Array]]) -> "FloatGraph":
        """To be stored: each of these layers takes `(x - shift) * gain`."""
        graph = self.graph.copy()
        replacements: dict[Node, list[Node]] = {}
        made: dict[tuple[str, int], str] = {}  # layers with one input and one smoothing share it
        for node in (each for each in self.linears if each.layer in smoothings):
            smoothing, replacements[node] = smoothings[node.layer], []
            if (key := (node.inputs[0], id(smoothing))) not in made:
                parts = "shift", "gain", "centred", "smoothed"
                shift, gain, centred, made[key] = (f"{node.writes[0]}:{part}" for part in parts)
                graph.constants.arrays.update(zip((shift, gain), smoothing, strict=True))
                replacements[node] += [
                    Node.new("Sub", [node.inputs[0], shift], centred),
                    Node.new("Mul", [centred, gain], made[key]),
                ]
            replacements[node].append(node.replace([made[key]]))
        graph.replace_nodes(replacements)
        return replace(self, graph=graph)


def _declare_sizes(output: ValueInfoProto, graph: Graph) -> None:
    """Exporters leave most sizes free, and name them after the last operator."""
    tensor, found = output.type.tensor_type, graph.shape(output.name)
    if found and not tensor.HasField("shape"):
        for _ in found:
            tensor.shape.dim.add()
    if len(tensor.shape.dim) == len(found):
        of_inputs = {size for name in graph.inputs for size in graph.shape(name)}
        for axis, size in zip(tensor.shape.dim, found, strict=True):
            if isinstance(size, int):
                axis.dim_value = size
            elif size in of_inputs and size and not axis.HasField("dim_value"):
                axis.dim_param = size
