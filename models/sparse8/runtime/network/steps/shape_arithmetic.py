"""Shape arithmetic, which is computed once for each shape and not at each call."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import onnx
from onnx import helper

from sparse8.graph import Graph, Node
from sparse8.graph.subgraph_extraction import subgraph_model
from sparse8.onnx_runtime import Session
from sparse8.runtime.network.limits import CallBudget
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.spec.values import Array

Shapes = tuple[tuple[int, ...], ...]


class ShapeFunction:
    """A small tensor as a function of shapes. ONNX Runtime computes it, once for each."""

    def __init__(self, model: onnx.ModelProto, max_bytes: float) -> None:
        session = Session(model, {}, max_bytes, optimize=False)
        names = [each.name for each in model.graph.input]

        @lru_cache(maxsize=512)
        def evaluate(shapes: Shapes) -> Array:
            inputs = {name: np.array(it, np.int64) for name, it in zip(names, shapes, strict=True)}
            return np.array(session.run(inputs)[0])

        self.evaluate = evaluate


class ShapeArithmeticStep(Step):
    """`nodes`, in order, lead from the outputs of Shape nodes to one small tensor."""

    kind = "reshape"

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        known: dict[bytes, ShapeFunction],
        max_bytes: float,
    ) -> None:
        shapes = [node for node in nodes if node.operator == "Shape"]
        self._sources = [
            (node.inputs[0], slice(node.attribute("start"), node.attribute("end")))
            for node in shapes
        ]
        super().__init__(nodes[-1].writes[0], [name for name, _ in self._sources], nodes[-1].writes)
        inputs = [
            helper.make_tensor_value_info(node.writes[0], onnx.TensorProto.INT64, [None])
            for node in shapes
        ]
        others = [node for node in nodes if node.operator != "Shape"]
        model = _anonymous(subgraph_model(graph, others, inputs, self.writes)[0])
        # Every block of a transformer has the same few.
        key = model.SerializeToString()
        if key not in known:
            known[key] = ShapeFunction(model, max_bytes)
        self._evaluate = known[key].evaluate

    def run(self, tensors: Tensors, dynamic: str, budget: CallBudget) -> None:
        shapes = tuple([tensors[name].shape[axes] for name, axes in self._sources])
        tensors[self.name] = self._evaluate(shapes)


def _anonymous(model: onnx.ModelProto) -> onnx.ModelProto:
    """Numbers the tensors in the order of their appearance."""
    numbers = {"": ""}

    def numbered(name: str) -> str:
        return numbers.setdefault(name, str(len(numbers)))

    graph = model.graph
    tensors: list[onnx.ValueInfoProto | onnx.TensorProto]
    tensors = [*graph.input, *graph.initializer, *graph.output]
    for tensor in tensors:
        tensor.name = numbered(tensor.name)
    for node in graph.node:
        node.name = node.doc_string = ""
        del node.metadata_props[:]
        node.input[:], node.output[:] = map(numbered, node.input), map(numbered, node.output)
    return model
