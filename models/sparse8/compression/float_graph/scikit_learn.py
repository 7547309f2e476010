"""What skl2onnx writes: class names, scores as a list of dictionaries, and scalers."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from sparse8.graph import Graph, Node
from sparse8.spec.network import ELEMENT_TYPES

_LABEL_ATTRIBUTES = "classlabels_strings", "classlabels_int64s", "classlabels_ints"


def class_labels(model: ModelProto) -> tuple[str, ...] | None:
    """The name of each column of the scores, if the graph has one list of them."""
    graph = Graph(model)
    found: set[tuple[str, ...]] = set()
    for node in graph.nodes:
        lists = [node.attribute(name) for name in _LABEL_ATTRIBUTES]
        # Without ZipMap, the label is picked from a constant by the best score's index.
        if node.operator == "ai.onnx.ml.ArrayFeatureExtractor":
            classes, index = node.operands(2)
            if graph.producer(index, "ArgMax") and classes in graph.constants.tensors:
                lists.append(
                    numpy_helper.to_array(graph.constants.tensors[classes]).ravel().tolist()
                )
        found.update(tuple(map(_as_text, each)) for each in lists if each)
    return found.pop() if len(found) == 1 else None


def _as_text(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def keep_tensor_outputs(model: ModelProto) -> list[str]:
    """Dictionaries of scores become a matrix. Returns the outputs that can't be kept."""
    graph = model.graph
    zipped = {node.output[0]: node for node in graph.node if node.op_type == "ZipMap"}
    for output in graph.output:
        if node := zipped.get(output.name):
            classes = sum(len(each.ints) + len(each.strings) for each in node.attribute)
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, classes]))
    dropped = []
    for output in list(graph.output):
        if output.type.tensor_type.elem_type not in ELEMENT_TYPES and len(graph.output) > 1:
            dropped.append(output.name)
            graph.output.remove(output)
    return dropped


def spell_out_scalers(graph: Graph) -> bool:
    """ONNX infers no shape past a Scaler, and without ranks no later layer can take its bias.

    Returns whether there was one.
    """
    replacements = {}
    for node in graph.nodes:
        if node.operator != "ai.onnx.ml.Scaler" or graph.dtype(node.inputs[0]) != "float32":
            continue
        offset, scale = node.attribute("offset"), node.attribute("scale")
        if offset and scale:
            (x,), (y,) = node.inputs, node.outputs
            for name, numbers in (("offset", offset), ("scale", scale)):
                graph.constants.arrays[f"{y}:{name}"] = np.array(numbers, np.float32)
            replacements[node] = [
                Node.new("Sub", [x, f"{y}:offset"], f"{y}:centred"),
                Node.new("Mul", [f"{y}:centred", f"{y}:scale"], y),
            ]
    graph.replace_nodes(replacements)
    return bool(replacements)
