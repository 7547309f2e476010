"""What is to be compressed: a layer, a chain, an ONNX graph or a traced module, in one form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from onnx import ModelProto, save_model

from sparse8.compression.calibration.padding import Arrays, Runner
from sparse8.compression.calibration.samples import Interface
from sparse8.compression.calibration.texts import Tokenize
from sparse8.compression.float_graph import FloatExecutor, FloatGraph, of_chain, of_onnx
from sparse8.compression.onnx_file import OnnxFile
from sparse8.errors import LimitError
from sparse8.runtime import trim_heap
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.metadata import NO_METADATA, Metadata

_LARGEST_ONNX = 2**31 - 2**24


@dataclass(frozen=True, eq=False)
class FloatModel:
    graph: FloatGraph
    #: The ONNX model as the user gave it, if they gave one. Results are judged against it.
    source: OnnxFile | None = None
    metadata: Metadata = NO_METADATA
    tokenize: Tokenize | None = None
    #: Layers that were picked one by one keep their shapes, and each gets the sparsity asked for.
    is_picked: bool = False

    @classmethod
    def of_layers(cls, layers: Sequence[FloatLayer]) -> "FloatModel":
        return cls(of_chain(layers), is_picked=True)

    @classmethod
    def of_onnx(
        cls, model: ModelProto, metadata: Metadata = NO_METADATA, tokenize: Tokenize | None = None
    ) -> "FloatModel":
        if (size := _stored_bytes(model)) >= _LARGEST_ONNX:
            raise LimitError(f"the model has {size:,} bytes; it must be under 2 GiB")
        found = cls.of_graph(of_onnx(model))
        metadata = metadata.model_copy(update={"input_rank": found.metadata.input_rank})
        return cls(found.graph, None if found.graph.is_chain else _saved(model), metadata, tokenize)

    @classmethod
    def of_graph(cls, graph: FloatGraph) -> "FloatModel":
        """A graph that is a chain is treated as one, so its source's form makes no difference."""
        if not graph.is_chain:
            return cls(graph)
        layers = [replace(graph.layers[x.layer], activation=x.activation) for x in graph.linears]
        if len(layers) > len(graph.layers):
            return cls(graph)
        chain = of_chain(layers, graph.inputs[0].name, graph.outputs[0])
        return cls(chain, metadata=Metadata(input_rank=graph.input_rank))

    @cached_property
    def program(self) -> FloatExecutor:
        return FloatExecutor(self.graph)

    @property
    def run(self) -> Runner:
        return self.source or self._run_program

    def free_memory(self) -> None:
        """Before work that needs much of it, and does not run the source."""
        if self.source:
            self.source.close()
        trim_heap()

    def _run_program(self, batch: Arrays) -> Arrays:
        tensors = self.program.run(self.graph.layers, batch, self.graph.outputs)
        return {name: tensors[name] for name in self.graph.outputs}

    @cached_property
    def interface(self) -> Interface:
        graph = self.graph
        free = [x._replace(shape=x.shape and (None, *x.shape[1:])) for x in graph.inputs]
        return Interface(
            inputs=graph.inputs,
            run=self.run,
            check=graph.input_rules(free).check,
            metadata=self.metadata,
            graph=graph.model,
            tokenize=self.tokenize,
            is_chain=graph.is_chain and not self.source,
        )

    @property
    def nbytes(self) -> int:
        if self.source:
            return self.source.nbytes
        weights = sum(layer.weight.nbytes for layer in self.graph.layers.values())
        return weights + _stored_bytes(self.graph.model)

    def to_onnx(self) -> OnnxFile | None:
        """None if it is too large for ONNX."""
        if self.source or self.nbytes >= _LARGEST_ONNX:
            return self.source
        return _saved(self.graph.to_float_model())


def _saved(model: ModelProto) -> OnnxFile:
    return OnnxFile(partial(save_model, model))


def _stored_bytes(model: ModelProto) -> int:
    return sum(tensor.ByteSize() for tensor in model.graph.initializer)
