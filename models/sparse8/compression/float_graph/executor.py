"""Runs a float graph forward and backward, with any weights in its layers.

NumPy multiplies by the layers, and ONNX Runtime runs the nodes between them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from sparse8.compression import parallel
from sparse8.compression.float_graph import derivatives
from sparse8.compression.float_graph.gelu import gelu
from sparse8.compression.float_graph.graph import FloatGraph, Layers
from sparse8.graph import Graph, Linear, Node
from sparse8.graph.subgraph_extraction import subgraph_session
from sparse8.onnx_runtime import Session
from sparse8.spec.activations import GELU, NONE, RELU
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

Tensors = dict[str, Array]
#: Their results don't depend on their input's values, or not so that it matters.
BLIND = "Shape", "Size", "IsNaN"


def as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def linear(layer: FloatLayer, x: Array) -> Array:
    """The layer's output before any activation."""
    y: Array = as_rows(x) @ layer.weight.T
    if layer.bias is not None:
        y += layer.bias
    return y.reshape(*x.shape[:-1], -1)


class LayerSite:
    """One use of a layer in the graph."""

    def __init__(self, node: Linear, graph: Graph, uses: Sequence[Linear]) -> None:
        self.name, self.activation = node.layer, node.activation
        (self.input,), (self.output,) = node.inputs, node.outputs
        self.is_first = node is uses[0]
        self.reads = [self.input]
        self._slope = f"{self.output}:slope"
        #: The earlier tensor that its output is added to, as in a residual block, and their sum.
        self.residual: str | None = None
        self.residual_sum: str | None = None
        add = graph.only_consumer(self.output)
        if add and add.operator == "Add" and self.activation == NONE and len(uses) == 1:
            earlier = graph.producers.get(other := add.other_input(self.output))
            if earlier and graph.position[earlier] < graph.position[node]:
                self.residual, self.residual_sum = other, add.writes[0]
                self.reads.append(other)

    def apply_to_all(self, layer: FloatLayer, runs: Sequence[Tensors]) -> None:
        parallel.each(lambda run: self.finish(linear(layer, run[self.input]), run), runs)

    def finish(self, y: Array, tensors: Tensors, taping: bool = False) -> None:
        """Applies the activation."""
        slope = None
        if self.activation == GELU:
            y, slope = gelu(y)
        elif self.activation == RELU:
            y, slope = np.maximum(y, 0), y > 0
        tensors[self.output] = y
        if taping and slope is not None:
            tensors[self._slope] = slope

    def before_activation(self, gradient: Array, tape: Tensors) -> Array:
        return gradient if self.activation == NONE else gradient * tape[self._slope]


class _Subgraph:
    """The nodes between two layers."""

    def __init__(self, nodes: Sequence[Node], graph: Graph, taped: Collection[str]) -> None:
        self.nodes, self._graph = nodes, graph
        made = [name for node in nodes for name in node.writes]
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        self.reads = [name for name in read if name not in made and name not in graph.constants]
        self.writes = [name for name in made if name in taped or not graph.is_private(name, nodes)]
        self._session: Session | None = None

    def run(self, tensors: Tensors) -> None:
        if self.writes:
            self._session = self._session or subgraph_session(
                self._graph, self.nodes, self.reads, self.writes
            )
            results = self._session.run({x: tensors[x] for x in self.reads})
            tensors.update(zip(self.writes, results, strict=True))


class FloatExecutor:
    def __init__(self, source: FloatGraph) -> None:
        self.graph = graph = source.graph
        #: The tensors whose values depend on a layer's weights.
        self.varying: set[str] = set()
        #: The tensors that a layer norm gives.
        self.normalized = source.layer_norm_outputs()
        taped = set(graph.outputs)
        for node in graph.nodes:
            follows = node.operator not in BLIND and not self.varying.isdisjoint(node.reads)
            if follows or isinstance(node, Linear):
                self.varying.update(node.writes)
                taped.update(node.reads, node.writes)

        nodes_of = defaultdict(list)
        for each in source.linears:
            nodes_of[each.layer].append(each)
        sites: dict[Node, LayerSite] = {
            each: LayerSite(each, graph, nodes_of[each.layer]) for each in source.linears
        }
        #: By layer: each of its uses, and the first.
        self.uses = {name: [sites[node] for node in nodes] for name, nodes in nodes_of.items()}
        self.sites = {name: uses[0] for name, uses in self.uses.items()}
        self.steps: list[LayerSite | _Subgraph] = []
        for is_ours, nodes in groupby(graph.nodes, sites.__contains__):
            if is_ours:
                self.steps += [sites[node] for node in nodes]
            else:
                self.steps.append(_Subgraph(list(nodes), graph, taped))
        # A layer's input, or an output, may be a constant.
        needed = {*graph.outputs, *(site.input for site in sites.values())}
        self._constants = {x: graph.constants[x] for x in needed if x in graph.constants}
        self._last_read = {name: at for at, step in enumerate(self.steps) for name in step.reads}
        self._for_gradients = {
            name
            for node in graph.nodes
            if not isinstance(node, Linear) and self.passes_gradients(node)
            for name in derivatives.values_needed(node, [x in self.varying for x in node.inputs])
        }

    def follower(self, site: LayerSite) -> str | None:
        """The layer that alone reads this one's output, if each of the two has one use."""
        node = self.graph.only_consumer(site.output)
        if (
            isinstance(node, Linear)
            and len(self.uses[site.name]) == len(self.uses[node.layer]) == 1
        ):
            return node.layer
        return None

    def walk(self, runs: Sequence[Tensors], kept: Collection[str] = ()) -> Iterator[LayerSite]:
        """Takes all runs through the graph together. The caller applies each layer to each."""
        for tensors in runs:
            tensors.update(self._constants)
        for at, step in enumerate(self.steps):
            if isinstance(step, LayerSite):
                yield step
            else:
                parallel.each(partial(self._run_subgraph, at, kept), runs)
            for tensors in runs:
                self._forget(at, kept, tensors)

    def _run_subgraph(self, at: int, kept: Collection[str], tensors: Tensors) -> None:
        step = self.steps[at]
        assert isinstance(step, _Subgraph)
        step.run(tensors)
        self._forget(at, kept, tensors)  # at once, or every run would hold its attention's weights

    def _forget(self, at: int, kept: Collection[str], tensors: Tensors) -> None:
        for name in list(tensors):
            if name not in kept and self._last_read.get(name, at) <= at:
                del tensors[name]

    def run(self, layers: Layers, batch: Tensors, wanted: Collection[str]) -> Tensors:
        tensors = dict(batch)
        for site in self.walk([tensors], wanted):
            site.finish(linear(layers[site.name], tensors[site.input]), tensors)
        return tensors

    def record(self, layers: Layers, batch: Tensors, wanted: Collection[str]) -> Tensors:
        """A run that also keeps what `backward` needs, which of most tensors is only the shape."""
        tape, held = self.graph.constants.arrays | batch, set[str]()
        for at, step in enumerate(self.steps):
            if isinstance(step, LayerSite):
                step.finish(linear(layers[step.name], tape[step.input]), tape, taping=True)
                held.add(step.output)
            else:
                step.run(tape)
                held.update(filter(self.is_varying_float, step.writes))
            done = {name for name in held if self._last_read.get(name, at) <= at}
            held -= done
            for name in done.difference(wanted, self._for_gradients):
                tape[name] = np.broadcast_to(np.float32(np.nan), tape[name].shape)
        return tape

    def backward(
        self,
        layers: Layers,
        tape: Tensors,
        seeds: Mapping[str, Array],
        visit: Callable[[LayerSite, Array], None],
    ) -> None:
        """From gradients at some tensors, gives `visit` the gradient at each layer's product."""
        gradients = dict(seeds)

        def add(name: str, gradient: Array) -> None:
            gradients[name] = gradients[name] + gradient if name in gradients else gradient

        for step in reversed(self.steps):
            if isinstance(step, _Subgraph):
                for node in reversed(step.nodes):
                    for name, gradient in self._through(node, tape, gradients):
                        add(name, gradient)
            elif step.output in gradients:
                gradient = step.before_activation(gradients.pop(step.output), tape)
                if step.input in self.varying:
                    passed = as_rows(gradient) @ layers[step.name].weight
                    add(step.input, passed.reshape(tape[step.input].shape))
                visit(step, gradient)

    def is_varying_float(self, name: str) -> bool:
        return name in self.varying and self.graph.dtype(name) in ("float32", "float64", "float16")

    def passes_gradients(self, node: Node) -> bool:
        varying = list(map(self.is_varying_float, node.inputs))
        return self.is_varying_float(node.writes[0]) and derivatives.is_known(node, varying)

    def _through(self, node: Node, tape: Tensors, gradients: Tensors) -> list[tuple[str, Array]]:
        if gradients.keys().isdisjoint(node.writes) or not self.passes_gradients(node):
            return []
        given = [
            gradients.pop(name) if name in gradients else np.zeros(tape[name].shape, np.float32)
            for name in node.writes
        ]
        ran = node, self.graph.opset, [tape.get(name) for name in node.inputs], tape[node.writes[0]]
        with np.errstate(all="ignore"):  # callers pass over a batch whose gradient is not finite
            return [
                (name, derivatives.gradient(derivatives.NodeRun(*ran, given, at)))
                for at, name in enumerate(node.inputs)
                if self.is_varying_float(name)
            ]
