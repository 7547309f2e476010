"""QCIR's tables, from bytes and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flatbuffers import Builder
from flatbuffers.number_types import Int8Flags, Int32Flags, Uint32Flags

from sparse8.errors import FormatError, ParameterError
from sparse8.formats.qcir.checked_flatbuffers import Table
from sparse8.formats.qcir.tensors import DEFINITIONS, DTYPES, KINDS, ROLES, Encoding, Tensor
from sparse8.spec import values

ROOTS = ("context", "graph", "binary_info")
LARGEST_DATA = 2**31 - 2**24  # FlatBuffers' offsets are 31 bits; the rest is for the tables
_PAIR = np.dtype([("scale", "<f4"), ("offset", "<i4")])
_LATER = "the file is from a release after ExecuTorch 0.5; sparse8 reads the QCIR of 0.4 and 0.5"


@dataclass(frozen=True)
class Node:
    name: str
    package: str
    operator: str
    inputs: Sequence[int]
    outputs: Sequence[int]


@dataclass(frozen=True)
class Document:
    """One graph."""

    name: str
    nodes: Sequence[Node]
    tensors: Sequence[Tensor]


def decode(data: bytes) -> list[Document]:
    if int.from_bytes(data[:4], "little") == 0x1234ABCD:
        raise FormatError(f"it starts with the magic 0x1234ABCD: {_LATER}")
    root = Table(memoryview(data))
    if root.has(2):
        return [_graph(root, root.text(0), 1)]
    if root.has(1):
        # No identifier tells the roots apart. Slot 1 starts with an offset either way: to a
        # BinaryInfo's Context, which has one field, or to a 0.4 Graph's first Tensor.
        first = root.first_child(1)
        if first is None or any(map(first.has, range(1, 6))):
            return [_graph(root, "", 0)]
        root = Table(root.vector(1, np.uint8).data)
    return [_graph(graph, graph.text(0), 1) for graph in root.children(0)]


def _graph(table: Table, name: str, first_slot: int) -> Document:
    tensors = [_tensor(child) for child in table.children(first_slot + 1)]
    nodes = []
    for node in table.children(first_slot):
        bounds = 0, len(tensors) - 1
        inputs, outputs = (
            values.integers(node.vector(slot, "<i4"), field, np.int32, FormatError, bounds).tolist()
            for slot, field in ((3, "a node's inputs"), (4, "a node's outputs"))
        )
        nodes.append(Node(node.text(0), node.text(1), node.text(2), inputs, outputs))
    return Document(name, nodes, tensors)


def _enum(table: Table, slot: int, field: str, names: tuple[str, ...]) -> str:
    number = table.number(slot, Int8Flags)
    return names[values.integer(number, field, 0, len(names) - 1, FormatError)]


def _tensor(table: Table) -> Tensor:
    if table.has(6) or table.has(7):
        raise FormatError(f"its tensor table has more than six fields: {_LATER}")
    qparam = table.child(4)
    return Tensor(
        table.text(0),
        tuple(table.vector(1, "<u4").tolist()),
        _enum(table, 3, "a tensor's dtype", DTYPES),
        _enum(table, 2, "a tensor's type", ROLES),
        _encoding(qparam) if qparam else None,
        table.vector(5, np.uint8).tobytes(),
    )


def _encoding(table: Table) -> Encoding:
    kind = _enum(table, 1, "an encoding's type", KINDS)
    if kind.startswith("bw_"):
        scales, offsets = table.vector(4, "<f4"), table.vector(5, "<i4")
    else:
        pairs = table.vector(6, _PAIR)
        scales, offsets = pairs["scale"], pairs["offset"]
    return Encoding(
        kind,
        tuple(scales.tolist()),
        tuple(offsets.tolist()),
        table.number(3, Int32Flags),
        table.number(2, Uint32Flags),
        _enum(table, 0, "an encoding's def", DEFINITIONS),
    )


def encode(document: Document, root: str) -> bytes:
    values.choice(root, "root", ROOTS, ParameterError)
    size = sum(len(tensor.data) for tensor in document.tensors)
    check_size(size)
    builder = Builder(size + 2**16)
    nodes = _tables(builder, [_put_node(builder, node) for node in document.nodes])
    tensors = _tables(builder, [_put_tensor(builder, tensor) for tensor in document.tensors])
    if root == "graph":
        return _finish(builder, {0: nodes, 1: tensors})
    graph = _table(builder, {0: builder.CreateString(document.name), 1: nodes, 2: tensors})
    context = _finish(builder, {0: _tables(builder, [graph])})
    if root == "context":
        return context
    outer = Builder(len(context) + 64)
    return _finish(outer, {0: outer.CreateString("sparse8"), 1: outer.CreateByteVector(context)})


def check_size(size: int) -> None:
    if size > LARGEST_DATA:
        raise FormatError(
            f"QCIR keeps weights dense and can't hold {size} bytes; the most is {LARGEST_DATA}"
        )


def _table(builder: Builder, offsets: dict[int, int], *numbers: tuple[int, object, int]) -> int:
    builder.StartObject(7)
    for slot, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for slot, flags, number in numbers:
        builder.PrependSlot(flags, slot, int(number), 0)
    return int(builder.EndObject())


def _tables(builder: Builder, offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())


def _vector(builder: Builder, items: object, dtype: str) -> int:
    return int(builder.CreateNumpyVector(np.asarray(items, dtype)))


def _finish(builder: Builder, offsets: dict[int, int]) -> bytes:
    builder.Finish(_table(builder, offsets))
    return bytes(builder.Output())


def _put_node(builder: Builder, node: Node) -> int:
    texts = [builder.CreateString(text) for text in (node.name, node.package, node.operator)]
    lists = [_vector(builder, items, "<i4") for items in (node.inputs, node.outputs, ())]
    return _table(builder, dict(enumerate(texts + lists)))


def _put_tensor(builder: Builder, tensor: Tensor) -> int:
    offsets = {
        0: builder.CreateString(tensor.name),
        1: _vector(builder, tensor.shape, "<u4"),
        4: _put_encoding(builder, tensor.encoding) if tensor.encoding else 0,
        5: builder.CreateByteVector(tensor.data),
    }
    role, dtype = ROLES.index(tensor.role), DTYPES.index(tensor.dtype)
    return _table(builder, offsets, (2, Int8Flags, role), (3, Int8Flags, dtype))


def _put_encoding(builder: Builder, encoding: Encoding) -> int:
    if encoding.has_bitwidth:
        offsets = {
            4: _vector(builder, encoding.scales, "<f4"),
            5: _vector(builder, encoding.offsets, "<i4"),
        }
    else:
        pairs = np.array(list(zip(encoding.scales, encoding.offsets, strict=True)), _PAIR)
        offsets = {6: _vector(builder, pairs.view("<u8"), "<u8")}
    return _table(
        builder,
        offsets,
        (0, Int8Flags, DEFINITIONS.index(encoding.definition)),
        (1, Int8Flags, KINDS.index(encoding.kind)),
        (2, Uint32Flags, encoding.bitwidth),
        (3, Int32Flags, encoding.axis),
    )
