"""Type inference: fills in `graph.types`."""

from onnx import TensorProto, ValueInfoProto

from sparse8.graph.graph import Graph
from sparse8.graph.node import Linear, Node
from sparse8.graph.subgraph_extraction import subgraph_model
from sparse8.graph.tensor_types import UNDEFINED, TensorType, dtype_name, element_type
from sparse8.onnx_runtime import Session
from sparse8.spec.network import DOMAIN, tensor_spec

#: Operators whose output holds only values of their first input, or zero.
SELECTING = (
    *("Expand", "Flatten", "Gather", "Identity", "MaxPool", "Relu", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
#: The operand that has the output's type.
_LIKE_OPERAND = {
    **dict.fromkeys((*SELECTING, "Clip", "Concat", "Mul", "Pad", "Resize"), 0),
    **{f"com.microsoft.QLinear{name}": 0 for name in ("Add", "Mul", "Sigmoid", "LeakyRelu")},
    **{"DequantizeLinear": 1, "QuantizeLinear": 2, "QLinearConv": 7, "QLinearMatMul": 7},
    **{"com.microsoft.QLinearConv": 7, "com.microsoft.QGemm": 8},
}


def infer_types(graph: Graph) -> None:
    """Have ONNX Runtime check a detached graph, and give the type and shape of each tensor."""
    types = _constant_types(graph) | {x.name: _input_type(x) for x in graph.header.graph.input}
    # Large constants are given as inputs, so that they are not copied.
    given = [*graph.inputs, *filter(graph.constants.is_large, graph.constants.arrays)]
    inputs = [types[name].value_info(name, names_dimensions=True) for name in given]
    nodes = []
    for node in graph.nodes:
        if isinstance(node, Linear):
            weight = f"{DOMAIN}:w:{node.writes[0]}"
            matrix = TensorType("float32", (node.in_features, node.out_features))
            inputs.append(matrix.value_info(weight))
            nodes += _stand_in(node, weight)
        else:
            nodes.append(node)
    made = [name for node in graph.nodes for name in node.writes]
    session = Session(*subgraph_model(graph, nodes, inputs, made), optimize=False)
    found = {x.name: TensorType.from_onnx_runtime(x.type, x.shape) for x in session.outputs}
    graph.types = types | found


def _constant_types(graph: Graph) -> dict[str, TensorType]:
    arrays, tensors = graph.constants.arrays.items(), graph.constants.tensors.items()
    types = {name: TensorType(array.dtype.name, array.shape) for name, array in arrays}
    return types | {name: TensorType(dtype_name(tensor.data_type)) for name, tensor in tensors}


def _input_type(declared: ValueInfoProto) -> TensorType:
    spec = tensor_spec(declared, "input")
    sizes = enumerate(spec.shape or ())
    shape = tuple(spec.dimension(axis) if size is None else size for axis, size in sizes)
    return TensorType(spec.dtype.name, shape)


def _stand_in(node: Linear, weight: str) -> list[Node]:
    """Standard operators that have a layer's types and shapes."""
    (x,), (y,) = node.inputs, node.outputs
    real, product = f"{DOMAIN}:x:{y}", f"{DOMAIN}:y:{y}"
    return [
        Node.new("Cast", [x], real, to=TensorProto.FLOAT),
        Node.new("MatMul", [real, weight], product, name=f"{DOMAIN}:{product}"),
        Node.new("Cast", [product], y, to=element_type(node.output_dtype)),
    ]


def propagate_dtypes(graph: Graph) -> None:
    """For readers, whose graph may not run as a whole: the types that 8-bit tensors need."""
    header = graph.header.graph
    for each in (*graph.value_info, *header.output, *header.input):
        graph.types[each.name] = TensorType(dtype_name(each.type.tensor_type.elem_type))
    graph.types |= _constant_types(graph)
    for node in graph.nodes:
        if (dtype := _output_dtype(graph, node)) != UNDEFINED:
            outputs = node.outputs if node.operator == "Split" else node.outputs[:1]
            graph.types |= dict.fromkeys(filter(None, outputs), TensorType(dtype))


def _output_dtype(graph: Graph, node: Node) -> str:
    match node.operator:
        case "Cast":
            return dtype_name(node.attribute("to", 0))
        case "ConstantOfShape":
            return dtype_name(node.attribute("value", TensorProto()).data_type)
        case "QuantizeLinear" if not node.operands(3)[2]:
            return dtype_name(node.attribute("output_dtype", 0) or TensorProto.UINT8)
        case "DequantizeLinear" if declared := node.attribute("output_dtype", 0):
            return dtype_name(declared)
        case operator if operator in _LIKE_OPERAND:
            return graph.dtype(node.operands(9)[_LIKE_OPERAND[operator]])
    return UNDEFINED
