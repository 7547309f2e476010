"""From a graph to a network: each layer that can be taken exactly becomes one node of ours."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from onnx import ModelProto, NodeProto

from sparse8.errors import FormatError, StateError, shown
from sparse8.formats.contents import COMPRESS_HINT
from sparse8.formats.folding import can_follow, fold
from sparse8.formats.graph import Graph
from sparse8.formats.limits import Limits
from sparse8.formats.onnx.constants import Constants
from sparse8.formats.onnx.external import UnreadableError, is_external, with_data
from sparse8.formats.onnx.leftovers import left_out
from sparse8.formats.onnx.nodes import every_node, every_tensor, label, needed_for
from sparse8.formats.onnx.products import Product
from sparse8.formats.operators import Operator
from sparse8.spec.network import DOMAIN, NetworkState, layer_node, names_read
from sparse8.spec.state import LayerState

#: A network keeps layers that nobody pruned, and a large block stores those in less.
_UNPRUNED_BLOCK = 1, 16
_DATATYPES = {"uint8": "UINT8", "int8": "INT8"}
#: From this version on, an initializer need not be an input too.
_LEAST_IR_VERSION = 4


def extract(
    model: ModelProto,
    nodes: Sequence[NodeProto],
    graph: Graph,
    constants: Constants,
    limits: Limits,
    folder: Path | None,
) -> NetworkState:
    """`nodes` are the model's in running order, and `graph` is made of them."""
    for node in every_node(model):
        if node.domain == DOMAIN:
            raise FormatError(f"the graph has {label(node)}, of a domain that ONNX files lack")
    outputs = [item.name for item in model.graph.output]
    nodes = needed_for(outputs, nodes)
    made = {name for node in nodes for name in node.output}
    products = {
        name: step
        for name, step in graph.layers.items()
        if isinstance(step, Product) and step.outputs[0] in made
    }
    limits.check("max_layers", len(products), "the number of layers")

    layers: dict[str, LayerState] = {}
    ours: dict[str, NodeProto] = {}
    reasons: dict[str, str] = {}
    dynamic, size = _shared_choice(products.values()), 0
    for name, product in products.items():
        try:
            layers[name], node = _take(name, product, graph, constants, dynamic)
        except UnreadableError:
            raise
        except (FormatError, StateError) as error:
            reasons[product.anchor] = str(error)
            continue
        ours[node.output[0]] = node
        size += layers[name].weight_values.nbytes
        limits.check_layer(layers[name], size)
    if not layers:
        first = next((f"layer {shown(n)}: {reasons[p.anchor]}" for n, p in products.items()), None)
        raise FormatError(
            "none of the graph's int8 layers can run in a network; "
            f"{first or 'none feeds an output'}. Start from the float model, and {COMPRESS_HINT}"
        )

    replaced = [ours.get(node.output[0], node) if node.output else node for node in nodes]
    kept = needed_for(outputs, replaced)
    return NetworkState(
        _assembled(model, kept, folder),
        layers,
        dynamic,
        left_out(kept, reasons, constants),
    )


def _take(
    name: str, product: Product, graph: Graph, constants: Constants, dynamic: str
) -> tuple[LayerState, NodeProto]:
    input_qparams = product.takes()
    if product.inexact:
        raise FormatError(product.inexact)
    if product.choice.get("dynamic") not in (None, dynamic):
        raise FormatError("it chooses a pair for each row, and other layers one for the tensor")
    arriving = constants.type_of(product.source)
    if product.reads_bytes and arriving not in _DATATYPES:
        raise FormatError(f"the type of its input is {arriving}; it must be int8 or uint8")
    tail = [product, *_exact_followers(product, graph)]
    state = fold(tail, input_qparams, keeps_range=False, unpruned_block=_UNPRUNED_BLOCK)

    output = tail[-1].outputs[0]
    leaving = "FP32" if state.output_scale is None else _DATATYPES.get(constants.type_of(output))
    if leaving is None:
        raise FormatError("the type of its output must be int8, uint8 or float32")
    input_datatype = _DATATYPES[arriving] if product.reads_bytes else "FP32"
    return state, layer_node(name, product.source, output, input_datatype, output_datatype=leaving)


def _exact_followers(product: Product, graph: Graph) -> Iterator[Operator]:
    """Unlike a chain, a network drops no rounding, so a layer ends at its first pair."""
    tail: list[Operator] = [product]
    is_quantized = product.gives() is not None
    for step in graph.followers(product):
        if step.role != "identity":
            if is_quantized or step.inexact or not can_follow(tail, step) or not _is_sound(step):
                return
            is_quantized = step.role == "recode"
        tail.append(step)
        yield step


def _is_sound(step: Operator) -> bool:
    """Whether a step reads floats, and has constants that a layer can hold."""
    with suppress(FormatError):
        for read in filter(None, (step.gives, step.bias, step.bounds)):
            read()
        return step.takes() is None
    return False


def _shared_choice(products: Iterable[Product]) -> str:
    """A network has one default for all the layers that choose their pair."""
    modes = {each.choice.get("dynamic") for each in products if each.choice and not each.inexact}
    return "row" if modes == {"row"} else "tensor"


def _assembled(source: ModelProto, nodes: Sequence[NodeProto], folder: Path | None) -> ModelProto:
    """A new model, so that the weights that are now in layers are freed with the old one."""
    old = source.graph
    used = {name for node in nodes for name in (*names_read(node), *node.output)}
    used.update(item.name for item in old.output)
    constant = {tensor.name for tensor in old.initializer}

    model = ModelProto(ir_version=max(source.ir_version, _LEAST_IR_VERSION))
    model.opset_import.extend(source.opset_import)
    model.metadata_props.extend(source.metadata_props)
    model.functions.extend(source.functions)
    new = model.graph
    new.name = str(old.name)
    new.node.extend(nodes)
    new.input.extend(item for item in old.input if item.name not in constant)
    new.output.extend(old.output)
    new.value_info.extend(item for item in old.value_info if item.name in used)
    for tensor in old.initializer:
        if tensor.name in used:
            new.initializer.add().CopyFrom(tensor)
    for tensor in filter(is_external, every_tensor(model)):
        tensor.CopyFrom(with_data(tensor, folder))
    return model
