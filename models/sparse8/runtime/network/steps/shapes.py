"""Steps that move no data: shape arithmetic, and views."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import onnx
from onnx import helper

from sparse8.errors import TensorError, shown
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.limits import Allowance
from sparse8.runtime.network.nodes import Node
from sparse8.runtime.network.sessions import Session
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.spec.values import Array

#: NumPy's limit on the rank.
MAX_RANK = 64
Shapes = tuple[tuple[int, ...], ...]


class Formula:
    """A small tensor as a function of shapes. ONNX Runtime computes it, once for each."""

    def __init__(self, model: onnx.ModelProto, max_bytes: float) -> None:
        session = Session(model, {}, max_bytes, optimize=False)
        names = [each.name for each in model.graph.input]

        @lru_cache(maxsize=512)
        def evaluate(shapes: Shapes) -> Array:
            inputs = {name: np.array(it, np.int64) for name, it in zip(names, shapes, strict=True)}
            return np.array(session.run(inputs, Allowance(max_bytes))[0])

        self.evaluate = evaluate


class ShapeArithmetic(Step):
    """`nodes`, in order, lead from the outputs of Shape nodes to one small tensor."""

    kind = "reshape"

    def __init__(self, flow: Dataflow, nodes: Sequence[Node], known: dict[bytes, Formula]) -> None:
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
        others = [node.proto for node in nodes if node.operator != "Shape"]
        model = _anonymous(flow.model_of(others, inputs, self.writes)[0])
        # Every block of a transformer has the same few.
        key = model.SerializeToString()
        if key not in known:
            known[key] = Formula(model, flow.max_bytes)
        self._evaluate = known[key].evaluate

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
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


class Reshape(Step):
    kind = "reshape"

    def __init__(self, node: Node) -> None:
        super().__init__(node.writes[0], node.inputs, node.writes)
        self._data, self._target = node.inputs
        self._copies_zeros = not node.attribute("allowzero", 0)

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
        x, target = tensors[self._data], tensors[self._target]
        try:
            if target.ndim != 1 or len(target) > MAX_RANK:
                raise ValueError
            shape = target.tolist()
            if self._copies_zeros and 0 in shape:
                shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
            if shape and min(shape) < -1:
                raise ValueError
            tensors[self.name] = x.reshape(shape)
        except (ValueError, IndexError):
            raise TensorError(
                f"{shown(self._data)} has shape {list(x.shape)}, and cannot be reshaped to "
                f"{shown(target.ravel()[:MAX_RANK].tolist())}"
            ) from None


class Transpose(Step):
    kind = "reshape"

    def __init__(self, node: Node) -> None:
        super().__init__(node.writes[0], node.inputs, node.writes)
        self._data, self._order = node.inputs[0], node.attribute("perm")

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
        x = tensors[self._data]
        try:
            tensors[self.name] = x.transpose(self._order)
        except ValueError:
            raise TensorError(
                f"{shown(self._data)} has shape {list(x.shape)}, and cannot be transposed by "
                f"{shown(self._order)}"
            ) from None
