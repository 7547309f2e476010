"""A graph's nodes: ONNX's own, our linear layers, and fused nodes that stand for several."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import lru_cache
from typing import Any, Generic, Protocol, Self, TypeVar

from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from sparse8.errors import shown
from sparse8.graph.proto_traversal import STANDARD_DOMAINS
from sparse8.spec.activations import NONE
from sparse8.spec.network import DOMAIN, names_read, subgraphs

MICROSOFT_DOMAIN = "com.microsoft"
#: ONNX Runtime's copies of standard operators, which it had before ONNX did.
_ALSO_STANDARD = "QuantizeLinear", "DequantizeLinear", "Gelu"
_FIELDS = {int: "i", float: "f", bytes: "s", tuple: "ints", TensorProto: "t"}


class Node:
    """One operator. A node never changes: a pass puts a new one in its place."""

    def __init__(self, proto: NodeProto) -> None:
        self._wrap(proto)

    def _wrap(self, proto: NodeProto) -> None:
        self.proto = proto
        domain, op_type = proto.domain, str(proto.op_type)
        is_copy = domain == MICROSOFT_DOMAIN and op_type in _ALSO_STANDARD
        #: `Add`, or with its domain if that is not ONNX's own: `com.microsoft.QGemm`.
        self.operator = op_type if domain in STANDARD_DOMAINS or is_copy else f"{domain}.{op_type}"
        #: By position. An absent one is empty.
        self.inputs: list[str] = list(proto.input)
        self.outputs: list[str] = list(proto.output)
        #: The tensors that it needs, its subgraphs' included, and those that it makes.
        self.reads = names_read(proto)
        self.writes = [name for name in self.outputs if name]

    @staticmethod
    def new(operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> "Node":
        return Node(helper.make_node(operator, inputs, [output], **attributes))

    def replace(
        self, inputs: Iterable[str] | None = None, output: str | None = None, **attributes: Any
    ) -> Self:
        """A copy with other inputs, another first output, or other attributes."""
        node, proto = copy(self), NodeProto()
        proto.CopyFrom(self.proto)
        if inputs is not None:
            proto.input[:] = inputs
        if output is not None:
            proto.output[0] = output
        for item in [each for each in proto.attribute if each.name in attributes]:
            proto.attribute.remove(item)
        proto.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
        node._wrap(proto)
        return node

    @property
    def name(self) -> str:
        return str(self.proto.name)

    @property
    def label(self) -> str:
        """For messages."""
        return node_label(self.proto)

    @property
    def has_subgraphs(self) -> bool:
        return any(True for _ in subgraphs(self.proto))

    def operands(self, count: int) -> list[str]:
        """The first `count` inputs. An absent one is empty."""
        return [*self.inputs[:count], *[""] * count][:count]

    def other_input(self, name: str) -> str:
        """Of a node with two."""
        return self.inputs[self.inputs[0] == name]

    def attribute(self, name: str, default: Any = None) -> Any:
        """Read as the type of `default`, so that a damaged file gives no other type."""
        for item in self.proto.attribute:
            if item.name == name:
                if (field := _FIELDS.get(type(default))) is None:
                    return _value(item)
                return tuple(item.ints) if field == "ints" else getattr(item, field)
        return default

    def unfused(self) -> Iterator["Node"]:
        """The nodes that a file would have for it."""
        yield self


class Linear(Node):
    """Applies one of the network's layers, as `spec.network.layer_node` says."""

    def __init__(
        self, proto: NodeProto, in_features: int, out_features: int, output_dtype: str = "float32"
    ) -> None:
        super().__init__(proto)
        self.in_features, self.out_features = in_features, out_features
        self.output_dtype = output_dtype

    @property
    def layer(self) -> str:
        return str(self.attribute("layer", b"").decode())

    @property
    def activation(self) -> str:
        """The one that the node names, which may not be the layer's own default."""
        return str(self.attribute("activation", NONE.encode()).decode())


class Fusion(Protocol):
    """What a pass found out about some nodes: their operands and their settings."""

    @property
    def inputs(self) -> Sequence[str]: ...


F = TypeVar("F", bound=Fusion, covariant=True)


class FusedNode(Node, Generic[F]):
    """Stands for the nodes of its `body`, which define it as those of an ONNX function do.

    Only the body is ever stored. It is also what runs where no kernel fits, and what the
    compressor differentiates. The operator is named for the fusion's class: `sparse8.Attention`.
    """

    def __init__(self, fusion: F, body: Sequence[Node], outputs: Sequence[str]) -> None:
        operator, name = type(fusion).__name__, body[-1].name
        super().__init__(helper.make_node(operator, fusion.inputs, outputs, name, domain=DOMAIN))
        self.fusion = fusion
        self.body = [inner for node in body for inner in node.unfused()]
        made = {name for node in self.body for name in node.writes}
        self.reads = [name for node in self.body for name in node.reads if name not in made]

    def unfused(self) -> Iterator[Node]:
        yield from self.body


def unfused(nodes: Iterable[Node]) -> list[Node]:
    return [inner for node in nodes for inner in node.unfused()]


def node_label(proto: NodeProto) -> str:
    return f"the operator {shown(proto.op_type)} (node {shown(proto.name)})"


@lru_cache(maxsize=256)
def default_attributes(operator: str, opset: int) -> dict[str, Any]:
    """By the operator's schema. ONNX Runtime runs a few operators in opsets before their first."""
    for version in (min(max(opset, 1), defs.onnx_opset_version()), defs.onnx_opset_version()):
        if defs.has(operator, version):
            attributes = defs.get_schema(operator, version).attributes
            return {name: _value(each.default_value) for name, each in attributes.items()}
    return {}


def _value(item: AttributeProto) -> Any:
    is_absent = item.ref_attr_name or item.type == AttributeProto.UNDEFINED
    return None if is_absent else helper.get_attribute_value(item)
