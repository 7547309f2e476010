"""Runs a float graph forward and backward, with any weights in its layers.

NumPy multiplies by the layers, and ONNX Runtime runs the stretches between them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from sparse8.compression.float_graph import derivatives
from sparse8.compression.float_graph.gelu import gelu
from sparse8.compression.float_graph.graph import FloatGraph, Layers
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.limits import Allowance
from sparse8.runtime.network.nodes import Node
from sparse8.runtime.network.sessions import Session
from sparse8.spec.activations import GELU, NONE, RELU
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import DOMAIN, LayerUse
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


class Site:
    """A layer's place in the graph."""

    def __init__(self, use: LayerUse, node: Node, flow: Dataflow) -> None:
        self.name, self.input, self.output = use.layer, node.inputs[0], use.output
        self.reads, self.nodes = [self.input], [node]
        self.activation = use.parameters.get("activation", NONE)
        self._slope = f"{self.output}:slope"
        #: The earlier tensor that its output is added to, as in a residual block.
        self.residual: str | None = None
        if self.activation == NONE and (add := flow.only_reader(self.output, "Add")):
            other = add.inputs[add.inputs[0] == self.output]
            if other in flow.makers and flow.makers[other].position < node.position:
                self.residual = other
                self.reads.append(other)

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


class Stretch:
    """The nodes between two layers."""

    def __init__(self, nodes: Sequence[Node], flow: Dataflow, taped: Collection[str]) -> None:
        self.nodes, self._flow = nodes, flow
        made = [name for node in nodes for name in node.writes]
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        self.reads = [name for name in read if name not in made and not flow.is_constant(name)]
        self._writes = [
            name
            for name in made
            if name in taped or any(reader not in nodes for reader in flow.readers[name])
        ]
        self._session: Session | None = None

    def run(self, tensors: Tensors) -> None:
        if self._writes:
            self._session = self._session or self._flow.session(
                self.nodes, self.reads, self._writes
            )
            results = self._session.run({x: tensors[x] for x in self.reads}, Allowance(np.inf))
            tensors.update(zip(self._writes, results, strict=True))


class Program:
    def __init__(self, graph: FloatGraph) -> None:
        self.flow = flow = graph.flow
        #: The tensors whose values depend on a layer's weights.
        self.varying: set[str] = set()
        taped = set(flow.outputs)
        for node in flow.nodes:
            follows = node.operator not in BLIND and not self.varying.isdisjoint(node.reads)
            if follows or node.proto.domain == DOMAIN:
                self.varying.update(node.writes)
                taped.update(node.reads, node.writes)

        uses = {use.output: use for use in graph.outline.uses}
        self.steps: list[Site | Stretch] = []
        for is_ours, nodes in groupby(flow.nodes, lambda node: node.proto.domain == DOMAIN):
            if is_ours:
                self.steps += [Site(uses[node.writes[0]], node, flow) for node in nodes]
            else:
                self.steps.append(Stretch(list(nodes), flow, taped))
        self.sites = {step.name: step for step in self.steps if isinstance(step, Site)}
        self._last_read = {name: at for at, step in enumerate(self.steps) for name in step.reads}

    def walk(self, runs: Sequence[Tensors], kept: Collection[str] = ()) -> Iterator[Site]:
        """Takes all runs through the graph together. The caller applies each layer to each."""
        for at, step in enumerate(self.steps):
            if isinstance(step, Site):
                yield step
            for tensors in runs:
                if isinstance(step, Stretch):
                    step.run(tensors)
                for name in list(tensors):
                    if name not in kept and self._last_read.get(name, at) <= at:
                        del tensors[name]

    def run(self, layers: Layers, batch: Tensors, wanted: Collection[str]) -> Tensors:
        tensors = dict(batch)
        for site in self.walk([tensors], wanted):
            site.finish(linear(layers[site.name], tensors[site.input]), tensors)
        return tensors

    def record(self, layers: Layers, batch: Tensors) -> Tensors:
        """A run that keeps all that `backward` needs."""
        tape = self.flow.constants | batch
        for step in self.steps:
            if isinstance(step, Site):
                step.finish(linear(layers[step.name], tape[step.input]), tape, taping=True)
            else:
                step.run(tape)
        return tape

    def backward(
        self,
        layers: Layers,
        tape: Tensors,
        seeds: Mapping[str, Array],
        visit: Callable[[Site, Array], None],
    ) -> None:
        """From gradients at some tensors, gives `visit` the gradient at each layer's product."""
        gradients = dict(seeds)

        def add(name: str, gradient: Array) -> None:
            gradients[name] = gradients[name] + gradient if name in gradients else gradient

        for step in reversed(self.steps):
            if isinstance(step, Stretch):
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
        floats = "tensor(float)", "tensor(double)", "tensor(float16)"
        return name in self.varying and self.flow.inferred[name].type in floats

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
        ran = node, self.flow.opset, [tape.get(name) for name in node.inputs], tape[node.writes[0]]
        with np.errstate(all="ignore"):  # callers pass over a batch whose gradient is not finite
            return [
                (name, derivatives.gradient(derivatives.Call(*ran, given, at)))
                for at, name in enumerate(node.inputs)
                if self.is_varying_float(name)
            ]
