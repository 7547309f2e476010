"""Has ONNX Runtime check a whole graph, and give the type and shape of each tensor."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from sparse8.errors import StateError, shown
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.nodes import Inferred, declared, type_name
from sparse8.runtime.network.sessions import Session
from sparse8.spec.network import DOMAIN, NetworkState


def survey(flow: Dataflow, state: NetworkState) -> None:
    flow.inferred = _infer(flow, state)
    _check_types(flow, state)


def _infer(flow: Dataflow, state: NetworkState) -> dict[str, Inferred]:
    """Standard operators stand in for our layers."""
    inferred = {
        name: Inferred(type_name(array.dtype), array.shape)
        for name, array in flow.constants.items()
    }
    for spec in state.inputs:
        axes = enumerate(spec.shape or ())
        shape = [spec.dimension(axis) if size is None else size for axis, size in axes]
        inferred[spec.name] = Inferred(type_name(spec.dtype), shape)
    names = [*(spec.name for spec in state.inputs), *filter(flow.is_large, flow.constants)]
    inputs = [declared(name, inferred[name], named=True) for name in names]

    nodes, uses = [], iter(state.uses)
    for node in flow.nodes:
        if node.proto.domain != DOMAIN:
            nodes.append(node.proto)
            continue
        use = next(uses)
        layer = state.layers[use.layer]
        real, weight, product = (f"{DOMAIN}:{part}:{use.output}" for part in "xwy")
        matrix = layer.in_features, layer.out_features
        inputs.append(helper.make_tensor_value_info(weight, TensorProto.FLOAT, matrix))
        element = helper.np_dtype_to_tensor_dtype(np.dtype(use.call(layer).output_dtype))
        nodes += [
            helper.make_node("Cast", [use.input], [real], to=TensorProto.FLOAT),
            helper.make_node("MatMul", [real, weight], [product], f"{DOMAIN}:{product}"),
            helper.make_node("Cast", [product], [use.output], to=element),
        ]
    made = [name for node in flow.nodes for name in node.writes]
    session = Session(*flow.model_of(nodes, inputs, made), math.inf, optimize=False)
    return inferred | {each.name: Inferred(each.type, each.shape) for each in session.outputs}


def _check_types(flow: Dataflow, state: NetworkState) -> None:
    wanted: list[tuple[str, Any]] = [
        (use.input, use.call(state.layers[use.layer]).input_dtype) for use in state.uses
    ]
    for name, dtype in (*wanted, *((spec.name, spec.dtype) for spec in state.outputs)):
        found = flow.inferred[name].type if name in flow.inferred else "constant of another type"
        if found != type_name(np.dtype(dtype)):
            raise StateError(
                f"{shown(name)} is a {found}, but the graph takes it for {np.dtype(dtype)}"
            )
