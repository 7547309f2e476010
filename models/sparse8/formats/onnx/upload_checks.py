"""What an uploaded network may not hold, because nothing bounds what it would do."""

from onnx import ModelProto

from sparse8.errors import shown
from sparse8.graph.node import MICROSOFT_DOMAIN, node_label
from sparse8.graph.proto_traversal import STANDARD_DOMAINS, every_node
from sparse8.spec.network import DOMAIN, subgraphs

_KNOWN_DOMAINS = (*STANDARD_DOMAINS, "ai.onnx.ml", MICROSOFT_DOMAIN, DOMAIN)
_LOOPS = ("Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling")
#: These name or hold code that a hardware provider compiled.
_COMPILED = ("EPContext", "Snpe")


def objection(model: ModelProto) -> str | None:
    """Why an upload may not be this network. Subgraphs and functions count too."""
    functions = {(each.domain, each.name) for each in model.functions}
    for node in every_node(model):
        if node.op_type in _LOOPS or (node.op_type != "If" and any(True for _ in subgraphs(node))):
            fault = "which can loop without end"
        elif node.op_type in _COMPILED:
            fault = "which runs compiled code"
        elif node.domain not in _KNOWN_DOMAINS and (node.domain, node.op_type) not in functions:
            fault = f"of the unknown domain {shown(node.domain)}"
        else:
            continue
        return f"the graph has {node_label(node)}, {fault}; an uploaded network may not"
    return None
