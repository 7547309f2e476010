"""QCIR, the FlatBuffers form of Qualcomm QNN graphs in ExecuTorch 0.4 and 0.5."""

from collections.abc import Sequence

from sparse8.errors import FormatError
from sparse8.formats.contents import Contents
from sparse8.formats.limits import Limits
from sparse8.formats.qcir import codec, reader, writer
from sparse8.formats.qcir.tensors import Encoding, Tensor
from sparse8.spec.state import LayerState

__all__ = ["Encoding", "Tensor", "read_tensors", "write_tensors"]


def read_tensors(data: bytes) -> list[Tensor]:
    """Every tensor of every graph in a file."""
    return [tensor for document in codec.decode(data) for tensor in document.tensors]


def write_tensors(tensors: Sequence[Tensor], root: str = "context") -> bytes:
    """A graph with no nodes. `root` is `context`, `graph` or `binary_info`."""
    return codec.encode(codec.Document("forward", [], tensors), root)


def scan(data: bytes, limits: Limits) -> Contents:
    documents = codec.decode(data)
    if not documents:
        raise FormatError("the file holds no QCIR graph")
    if len(documents) == 1:
        return reader.finder_of(documents[0], "").contents()
    graphs = [reader.finder_of(document, f"{document.name}/").contents() for document in documents]
    entries = {name: entry for graph in graphs for name, entry in graph.entries.items()}
    return Contents(entries, f"the file has {len(graphs)} graphs")


def write(states: Sequence[LayerState], root: str = "context") -> bytes:
    return codec.encode(writer.document_of(states), root)
