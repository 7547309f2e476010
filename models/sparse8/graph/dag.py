"""Producers, consumers and order, for anything that reads and writes named tensors."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from sparse8.errors import FormatError, shown


class Vertex(Protocol):
    @property
    def reads(self) -> Sequence[str]: ...
    @property
    def writes(self) -> Sequence[str]: ...


V = TypeVar("V", bound=Vertex)


class Dag(Generic[V]):
    def __init__(self, nodes: Iterable[V], outputs: Iterable[str]) -> None:
        self.outputs = list(outputs)
        self._is_output = frozenset(self.outputs).__contains__
        self.set_nodes(nodes)

    def set_nodes(self, nodes: Iterable[V]) -> None:
        self.nodes = list(nodes)
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self.producers = _producers(self.nodes)
        self.consumers: dict[str, list[V]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                self.consumers[name].append(node)

    def only_consumer(self, name: str) -> V | None:
        """The one node that reads this tensor, unless the tensor is an output too."""
        consumers = self.consumers[name]
        return consumers[0] if len(consumers) == 1 and not self._is_output(name) else None

    def is_private(self, name: str, nodes: Iterable[V]) -> bool:
        """Whether nothing but these nodes needs the tensor."""
        allowed = set(nodes)
        return not self._is_output(name) and all(each in allowed for each in self.consumers[name])


def _producers(nodes: Iterable[V]) -> dict[str, V]:
    producers: dict[str, V] = {}
    for node in nodes:
        for name in node.writes:
            if name in producers:
                raise FormatError(f"the graph makes the tensor {shown(name)} twice")
            producers[name] = node
    return producers


def topological_sort(nodes: Sequence[V]) -> list[V]:
    """Each node after those that it reads. Nodes that are so already keep their order."""
    producers = _producers(nodes)
    ordered: dict[V, None] = {}
    entered = set()
    pending = [(node, False) for node in reversed(nodes)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered[node] = None
        elif node not in ordered:
            if node in entered:
                raise FormatError(f"the graph has a cycle through {shown(node.writes[0])}")
            entered.add(node)
            pending.append((node, True))
            pending += [(producers[name], False) for name in node.reads if name in producers]
    return list(ordered)


def needed_for(outputs: Iterable[str], nodes: Sequence[V]) -> list[V]:
    """Those of these sorted nodes that the outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.writes):
            kept.append(node)
            wanted.update(node.reads)
    return kept[::-1]
