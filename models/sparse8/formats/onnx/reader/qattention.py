"""ONNX Runtime's transformer optimizer, which Optimum runs, hides a layer in each attention."""

from collections.abc import Callable

from onnx import helper, parser

from sparse8.graph import MICROSOFT_DOMAIN, Graph, Node
from sparse8.graph.proto_traversal import unused_name

_KEPT_ATTRIBUTES = "num_heads", "scale", "mask_filter_value", "unidirectional"
#: From this opset on, Split must be told how many parts to make.
_COUNTED_SPLIT_OPSET = 18
_CUMSUM_OPSET = 11
#: These give one length for each sample, which MultiHeadAttention takes as it is.
_GIVING_LENGTHS = "com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization"
#: QAttention takes two masks that MultiHeadAttention lacks: each sample's end and then each one's
#: start, and one column, which masks nothing. Only a call's shapes show which a mask is.
_MASK_CONVERSION = """convert (@mask, @x) => (@y) {
    @zero = Constant<value = int64[1] {0}>()
    @one = Constant<value = int64[1] {1}>()
    @two = Constant<value = int64[1] {2}>()
    @x_shape = Shape(@x)
    @batch = Slice(@x_shape, @zero, @one)
    @tokens = Slice(@x_shape, @zero, @two)
    @shape = Shape(@mask)
    @rank = Shape(@shape)
    @axis = Sub(@rank, @one)
    @width = Gather(@shape, @axis)
    @twice = Mul(@batch, @two)
    @is_vector = Equal(@rank, @one)
    @has_two_each = Equal(@width, @twice)
    @is_span = And(@is_vector, @has_two_each)
    @is_matrix = Equal(@rank, @two)
    @is_narrow = Equal(@width, @one)
    @is_column = And(@is_matrix, @is_narrow)
    @y = If(@is_span) <
        then_branch = span () => (int32[] @inside) {
            @ones = ConstantOfShape<value = int32[1] {1}>(@tokens)
            @along = Constant<value = int64 {1}>()
            @places = CumSum<exclusive = 1>(@ones, @along)
            @columns = Concat<axis = 0>(@two, @batch, @one)
            @bounds = Reshape(@mask, @columns)
            @first = Constant<value = int64 {0}>()
            @ends = Gather(@bounds, @first)
            @starts = Gather(@bounds, @along)
            @is_before_end = Less(@places, @ends)
            @is_early = Less(@places, @starts)
            @has_started = Not(@is_early)
            @is_inside = And(@is_before_end, @has_started)
            @inside = Cast<to = 6>(@is_inside)
        },
        else_branch = other () => (int32[] @either) {
            @either = If(@is_column) <
                then_branch = column () => (int32[] @all) {
                    @all = ConstantOfShape<value = int32[1] {1}>(@tokens)
                },
                else_branch = plain () => (int32[] @same) { @same = Identity(@mask) }>
        }>
}"""


def split_qattention(graph: Graph, names: Callable[[], set[str]]) -> None:
    """Replace each QAttention with its product, and an attention that has no weight.

    `names` gives all that the model uses.
    """
    fused = [node for node in graph.nodes if _can_split(node)]
    taken = names() if fused else set()
    masks: dict[str, str] = {}
    replacements = {}
    for node in fused:
        mask, nodes = node.operands(6)[5], []
        packed = unused_name(f"{node.outputs[0]}/qkv", taken)
        if mask and mask not in masks and _may_need_conversion(graph, mask):
            nodes = _mask_conversion(mask, packed, taken)
            masks[mask] = nodes[-1].writes[0]
        replacements[node] = nodes + _parts(node, packed, masks.get(mask, mask), graph.opset, taken)
    graph.replace_nodes(replacements)


def _can_split(node: Node) -> bool:
    if node.operator != "com.microsoft.QAttention" or not node.reads or not node.writes:
        return False
    has_cache = node.operands(9)[8] or any(node.outputs[1:])
    return not has_cache and not node.attribute("do_rotary", 0)


def _may_need_conversion(graph: Graph, mask: str) -> bool:
    return graph.opset >= _CUMSUM_OPSET and not graph.producer(mask, *_GIVING_LENGTHS)


def _mask_conversion(mask: str, x: str, taken: set[str]) -> list[Node]:
    prefix = unused_name("sparse8_mask", taken) + "_"
    function = parser.parse_function(_MASK_CONVERSION.replace("@", prefix))
    given = [
        Node.new("Identity", [name], own)
        for name, own in zip((mask, x), function.input, strict=True)
    ]
    return [*given, *(Node(proto) for proto in function.node)]


def _parts(node: Node, packed: str, mask: str, opset: int, taken: set[str]) -> list[Node]:
    q, weight, bias, scale, w_scale, _, zero, w_zero = node.operands(8)
    y = node.outputs[0]
    thirds = [unused_name(f"{y}/{part}", taken) for part in "qkv"]
    operands = [q, weight, scale, w_scale, zero, w_zero, bias]
    product = Node.new(
        "MatMulIntegerToFloat", operands, packed, name=node.name, domain=MICROSOFT_DOMAIN
    )
    count = 3 if opset >= _COUNTED_SPLIT_OPSET else None
    split = helper.make_node("Split", [packed], thirds, axis=2, num_outputs=count)
    attention = helper.make_node(
        "MultiHeadAttention", [*thirds, "", mask], [y], domain=MICROSOFT_DOMAIN
    )
    attention.attribute.extend(x for x in node.proto.attribute if x.name in _KEPT_ATTRIBUTES)
    return [product, Node(split), Node(attention)]
