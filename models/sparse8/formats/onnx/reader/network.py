"""From a graph to a network: each layer that can be taken exactly becomes one node of ours."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from sparse8.errors import FormatError, StateError, shown
from sparse8.formats.chains.finder import ChainFinder
from sparse8.formats.chains.folding import can_follow, fold
from sparse8.formats.chains.operator_ir import Operator
from sparse8.formats.contents import COMPRESS_HINT
from sparse8.formats.limits import Limits
from sparse8.formats.onnx.external_data import load_external_data
from sparse8.formats.onnx.reader.left_out import left_out
from sparse8.formats.onnx.reader.products import Product
from sparse8.graph import Graph, Node, passes
from sparse8.graph.constants import UnreadableError
from sparse8.graph.node import node_label
from sparse8.graph.proto_traversal import nested
from sparse8.spec.network import DOMAIN, NetworkState, layer_node
from sparse8.spec.state import LayerState

#: A network keeps layers that nobody pruned, and a large block stores those in less.
_UNPRUNED_BLOCK = 1, 16
_DATATYPES = {"uint8": "UINT8", "int8": "INT8"}


def network_of(
    graph: Graph, finder: ChainFinder, limits: Limits, folder: Path | None
) -> NetworkState:
    """`finder` has the operators of `graph`."""
    if own := next((x for x in nested(x.proto for x in graph.nodes) if x.domain == DOMAIN), None):
        raise FormatError(f"the graph has {node_label(own)}, of a domain that ONNX files lack")
    graph = graph.copy()
    passes.eliminate_dead_nodes(graph)
    products = {
        name: step
        for name, step in finder.layers.items()
        if isinstance(step, Product) and step.outputs[0] in graph.producers
    }
    limits.check("max_layers", len(products), "the number of layers")

    layers: dict[str, LayerState] = {}
    replacements: dict[Node, list[Node]] = {}
    reasons: dict[str, str] = {}
    first_uses: dict[str, str] = {}
    dynamic, size = _shared_dynamic_mode(products.values()), 0
    for name, product in products.items():
        try:
            state, output, datatypes = _take(product, finder, graph, dynamic)
        except UnreadableError:
            raise
        except (FormatError, StateError) as error:
            reasons[product.anchor] = str(error)
            continue
        # A block that runs several times, as ALBERT's does, is stored once.
        first_use = first_uses.setdefault(product.weight, name)
        if first_use != name and _are_equal(layers[first_use], state):
            name = first_use
        else:
            layers[name] = state
            size += state.weight_values.nbytes
            limits.check_layer(state, size)
        node = layer_node(name, product.source, output, **datatypes)
        replacements[graph.producers[output]] = [Node(node)]
    if not layers:
        first = next((f"layer {shown(n)}: {reasons[p.anchor]}" for n, p in products.items()), None)
        raise FormatError(
            "none of the graph's int8 layers can run in a network; "
            f"{first or 'none feeds an output'}. Start from the float model, and {COMPRESS_HINT}"
        )

    graph.replace_nodes(replacements)
    passes.eliminate_dead_nodes(graph)
    # A new model, so that the weights that are now in layers are freed with the old one.
    model = graph.to_model()
    load_external_data(model, folder)
    return NetworkState(model, layers, dynamic, left_out(graph, reasons))


def _are_equal(first: LayerState, second: LayerState) -> bool:
    ours, theirs = first.to_fields(), second.to_fields()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[x], theirs[x]) for x in ours)


def _take(
    product: Product, finder: ChainFinder, graph: Graph, dynamic: str
) -> tuple[LayerState, str, dict[str, str]]:
    """The layer, the tensor that it ends in, and its node's datatypes."""
    input_qparams = product.input_qparams()
    if product.inexact:
        raise FormatError(product.inexact)
    if product.dynamic_fields.get("dynamic") not in (None, dynamic):
        raise FormatError("it quantizes its input per row, and other layers per tensor")
    arriving = graph.dtype(product.source)
    if product.reads_bytes and arriving not in _DATATYPES:
        raise FormatError(f"the type of its input is {arriving}; it must be int8 or uint8")
    tail = [product, *_exact_followers(product, finder)]
    state = fold(tail, input_qparams, keeps_range=False, unpruned_block=_UNPRUNED_BLOCK)

    output = tail[-1].outputs[0]
    leaving = "FP32" if state.output_scale is None else _DATATYPES.get(graph.dtype(output))
    if leaving is None:
        raise FormatError("the type of its output must be int8, uint8 or float32")
    input_datatype = _DATATYPES[arriving] if product.reads_bytes else "FP32"
    return state, output, {"input_datatype": input_datatype, "output_datatype": leaving}


def _exact_followers(product: Product, finder: ChainFinder) -> Iterator[Operator]:
    """Unlike a chain, a network drops no rounding, so a layer ends where it first quantizes."""
    tail: list[Operator] = [product]
    is_quantized = product.output_qparams() is not None
    for step in finder.followers(product):
        if step.role != "identity":
            if is_quantized or step.inexact or not can_follow(tail, step) or not _is_sound(step):
                return
            is_quantized = step.role == "requantize"
        tail.append(step)
        yield step


def _is_sound(step: Operator) -> bool:
    """Whether a step reads floats, and has constants that a layer can hold."""
    with suppress(FormatError):
        for read in filter(None, (step.output_qparams, step.bias, step.bounds)):
            read()
        return step.input_qparams() is None
    return False


def _shared_dynamic_mode(products: Iterable[Product]) -> str:
    """A network has one default for all the layers with dynamic quantization."""
    modes = {
        each.dynamic_fields.get("dynamic")
        for each in products
        if each.dynamic_fields and not each.inexact
    }
    return "row" if modes == {"row"} else "tensor"
