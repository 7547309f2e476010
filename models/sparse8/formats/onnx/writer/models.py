"""Chains and networks as ONNX with standard operators only, in a form that we read back."""

from collections.abc import Collection, Sequence

import numpy as np
import orjson
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, version_converter

from sparse8.errors import FormatError, LimitError, shown
from sparse8.formats.onnx.writer.contrib_lowering import not_standard, standardize
from sparse8.formats.onnx.writer.emitter import Emitter
from sparse8.graph import Node
from sparse8.graph.proto_traversal import STANDARD_DOMAINS, names_in, nested, standard_opset
from sparse8.spec.call_resolution import resolve
from sparse8.spec.network import DOMAIN, NetworkState
from sparse8.spec.state import LayerState

#: A chain's graph is its float call, which ignores the output's qparams. This key keeps them.
OUTPUT_QPARAMS = "sparse8.output_pair"
PRODUCER = "sparse8"
_LARGEST_FILE = 2**31 - 2**24  # Protobuf's limit, less some room for the nodes
_LEAST_OPSET, _CHAIN_OPSET, _CHAIN_IR_VERSION = 11, 13, 7
_KEPT_DOMAINS = (*STANDARD_DOMAINS, "ai.onnx.ml")


def of_chain(states: Sequence[LayerState], rank: int, exact: bool) -> ModelProto:
    """A chain takes any rank, but ONNX must declare one."""
    leading = ["rows"] if rank == 2 else [f"axis_{axis}" for axis in range(rank - 1)]
    _check_size(states, 0)
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [*leading, width])]
        for name, width in (("input", states[0].in_features), ("output", states[-1].out_features))
    ]
    model = helper.make_model(
        helper.make_graph([], "chain", ends[0], ends[1]),
        opset_imports=[helper.make_opsetid("", _CHAIN_OPSET)],
        ir_version=_CHAIN_IR_VERSION,
        producer_name=PRODUCER,
    )
    emitter, x = Emitter(model.graph, _CHAIN_OPSET, ["input", "output"], exact), "input"
    calls = resolve([state.defaults for state in states], np.dtype(np.float32), {})
    for index, (state, call) in enumerate(zip(states, calls, strict=True)):
        output = "output" if index == len(states) - 1 else emitter.fresh(f"{index}/output")
        emitter.layer(str(index), state, call, x, output)
        x = output
    if qparams := states[-1].defaults.qparams("output"):
        helper.set_model_props(model, {OUTPUT_QPARAMS: orjson.dumps(qparams).decode()})
    return model


def of_network(network: NetworkState, exact: bool) -> ModelProto:
    _check_size(network.layers.values(), network.model.ByteSize())
    source = _in_a_late_enough_opset(network.model)
    opset, old = standard_opset(source), source.graph
    model = ModelProto(ir_version=source.ir_version, producer_name=PRODUCER)
    model.opset_import.extend(each for each in source.opset_import if each.domain in _KEPT_DOMAINS)
    model.metadata_props.extend(
        each for each in source.metadata_props if each.key != OUTPUT_QPARAMS
    )
    new = model.graph
    new.name = old.name or "network"
    for part in ("input", "output", "initializer", "value_info"):
        getattr(new, part).extend(getattr(old, part))

    emitter, uses = Emitter(new, opset, names_in(source), exact), iter(network.uses)
    for node in old.node:
        if node.domain == DOMAIN:
            use = next(uses)
            state = network.layers[use.layer]
            call = use.call(state)
            if not call.input_qparams:
                call = use.call(state, dynamic=network.dynamic)
            emitter.layer(use.layer, state, call, use.input, use.output)
        elif not _is_standard(node, opset):
            standardize(Node(node), emitter, opset)
        elif inner := next((x for x in nested([node]) if not _is_standard(x, opset)), None):
            raise not_standard(Node(inner))
        else:
            new.node.append(node)
    return model


def _is_standard(node: NodeProto, opset: int) -> bool:
    """ONNX Runtime puts a few of its own operators in the standard domain."""
    if node.domain in STANDARD_DOMAINS:
        return defs.has(node.op_type, min(opset, defs.onnx_opset_version()))
    return node.domain in _KEPT_DOMAINS


def _check_size(states: Collection[LayerState], other_bytes: int) -> None:
    size = other_bytes + sum(state.out_features * (state.in_features + 17) for state in states)
    if size > _LARGEST_FILE:
        raise LimitError(
            f"ONNX holds dense weights, here of {size} bytes; one file holds at most "
            f"{_LARGEST_FILE}, so save the model as safetensors"
        )


def _in_a_late_enough_opset(model: ModelProto) -> ModelProto:
    if standard_opset(model) >= _LEAST_OPSET:
        return model
    declared = ModelProto()
    declared.CopyFrom(model)
    declared.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    try:
        return version_converter.convert_version(declared, _LEAST_OPSET)
    except (RuntimeError, ValueError, IndexError, version_converter.ConvertError) as cause:
        raise FormatError(
            f"the layers need opset {_LEAST_OPSET}, and the network's opset "
            f"{standard_opset(model)} can't be raised: {shown(str(cause))}"
        ) from None
