"""A network whose layers are still float."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from sparse8.formats.onnx.nodes import needed_for
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.simplify import fold_constants, merge_twins
from sparse8.runtime.network.survey import survey
from sparse8.spec.dense import state_from_dense
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import NetworkState, names_read

Layers = dict[str, FloatLayer]
#: From this version on, an initializer need not be an input too.
_LEAST_IR_VERSION = 4


@dataclass(frozen=True, eq=False)
class FloatGraph:
    """`model` is as a network's. Each layer has one node, which also names its activation."""

    model: ModelProto
    layers: Layers
    left_out: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def outline(self) -> NetworkState:
        """The network with every weight zero."""
        empty = {
            name: state_from_dense(np.zeros(layer.weight.shape, np.int8), 1.0)
            for name, layer in self.layers.items()
        }
        return NetworkState(self.model, empty, "row", self.left_out)

    @cached_property
    def flow(self) -> Dataflow:
        flow = Dataflow(self.outline, np.inf)
        survey(flow, self.outline)
        fold_constants(flow)
        merge_twins(flow)
        return flow


def with_nodes(
    source: ModelProto, nodes: Sequence[NodeProto], added: Iterable[TensorProto] = ()
) -> ModelProto:
    """A new model of these ordered nodes, without whatever its outputs don't need."""
    old = source.graph
    outputs = [item.name for item in old.output]
    nodes = needed_for(outputs, nodes)
    used = {*outputs, *(name for node in nodes for name in names_read(node))}
    constant = {tensor.name for tensor in old.initializer}

    model = ModelProto(ir_version=max(source.ir_version, _LEAST_IR_VERSION))
    model.opset_import.extend(source.opset_import)
    model.metadata_props.extend(source.metadata_props)
    model.graph.name = old.name or "network"
    model.graph.node.extend(nodes)
    model.graph.input.extend(item for item in old.input if item.name not in constant)
    model.graph.output.extend(old.output)
    for tensor in (*old.initializer, *added):
        if tensor.name in used:
            model.graph.initializer.add().CopyFrom(tensor)
    return model
