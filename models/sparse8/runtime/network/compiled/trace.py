"""What a trace has found so far: each tensor's view, and the instructions and formulas."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparse8.graph import Graph
from sparse8.kernels.program import rowwise
from sparse8.kernels.program.instructions import Operation
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.network.compiled.tensors import (
    Axis,
    Buffer,
    Constant,
    Formula,
    Rows,
    Source,
    View,
    broadcast,
    fixed,
    require,
    rows_of,
    width_of,
)
from sparse8.spec.network import NetworkState, TensorSpec
from sparse8.spec.values import Array

#: Over all of a graph's views, so that a hostile graph can't fill the memory with them.
_MOST_COLUMNS = 2**24


class TracedOp(NamedTuple):
    """An instruction, before its operands have addresses."""

    operation: Operation
    name: str
    reads: tuple[Source, ...]
    writes: tuple[Buffer, ...]


class TracedOutput(NamedTuple):
    buffer: Buffer
    #: Of one row.
    shape: tuple[int, ...]


class Trace:
    def __init__(
        self,
        graph: Graph,
        state: NetworkState,
        layers: Mapping[str, SparseLinear],
        mask: str | None,
    ) -> None:
        self.graph, self.state, self.layers = graph, state, layers
        self.uses = {use.output: use for use in state.uses}
        #: If not, the "tokens" are a batch's samples, which nothing may mix or count.
        self.has_sequences = mask is not None
        self.steps: list[TracedOp] = []
        self.formulas: list[Formula] = []
        self.producers: dict[Source, TracedOp] = {}
        #: The tensor that is being traced, which names its steps.
        self.name = ""
        self._views: dict[str, View] = {}
        self._known: dict[Any, Any] = {}
        self._columns = 0
        self.positions = self.formula(Rows.TOKEN, 1, lambda piece: piece.positions[:, None])
        self.lengths = self.formula(Rows.SAMPLE, 1, lambda piece: piece.lengths[:, None])
        for spec in state.inputs:
            self[spec.name] = self._input(spec, mask)

    def _input(self, spec: TensorSpec, mask: str | None) -> View:
        shape = self._declared(spec, Rows.TOKEN)
        if spec.name == mask:
            return View.of_array(np.ones(1, spec.dtype), (1, Axis.BROADCAST))
        name, width = spec.name, width_of(shape)
        rows = self.formula(Rows.TOKEN, width, lambda piece: piece.inputs[name].reshape(-1, width))
        return View.of(rows, shape)

    def _declared(self, spec: TensorSpec, rows: Rows) -> tuple[int | Axis, ...]:
        leading: list[int | Axis] = [1] if self.has_sequences else []
        leading += [Axis.TOKEN] if rows == Rows.TOKEN else []
        shape = spec.shape or ()
        rest = [size for size in shape[len(leading) :] if size is not None]
        require(shape == (*[None] * len(leading), *rest))
        return (*leading, *rest)

    def __getitem__(self, name: str) -> View:
        if name not in self._views:
            self[name] = View.of_array(self.graph.constants.arrays[name])
        return self._views[name]

    def __setitem__(self, name: str, view: View) -> None:
        self._spend(view.columns.size)
        self._views[name] = view

    def _spend(self, columns: int) -> None:
        self._columns += columns
        require(self._columns <= _MOST_COLUMNS)

    def constant(self, name: str) -> Array:
        """It may be too large for a view."""
        if name in self.graph.constants.arrays:
            return self.graph.constants.arrays[name]
        require(self[name].shape == self[name].columns.shape)
        return self[name].values

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def formula(
        self, rows: Rows, width: int, function: Callable[..., Array], *operands: Formula
    ) -> Formula:
        self.formulas.append(Formula(rows, width, function, operands))
        return self.formulas[-1]

    def evaluate(self, function: Callable[..., Any], views: Sequence[View], dtype: Any) -> View:
        """An elementwise NumPy function of constants, at once, or of formulas, in each call."""
        shape = broadcast(*(view.shape for view in views))
        rows, views = rows_of(shape, views), [view.expanded(shape) for view in views]
        if rows == Rows.ONE:
            result = np.asarray(function(*(view.values for view in views)))
            is_symbolic = result.dtype == object and dtype == np.int64
            return View.of_array(result if is_symbolic else result.astype(dtype), shape)

        formulas = [self.as_formula(view, rows) for view in views]

        def compute(_: Any, *operands: Array) -> Array:
            with np.errstate(all="ignore"):
                return np.asarray(function(*operands), dtype)

        return View.of(self.formula(rows, width_of(shape), compute, *formulas), shape)

    def as_formula(self, view: View, rows: Rows) -> Formula:
        """With the view's columns in order. That of a constant has one row."""
        source, columns = view.source, view.columns.ravel()
        self._spend(len(columns))
        if isinstance(source, Constant):
            values = view.values.reshape(1, -1)
            require(values.dtype != object)
            return self.formula(Rows.ONE, len(columns), lambda _: values)
        require(isinstance(source, Formula))
        assert isinstance(source, Formula)
        if not view.is_whole:
            source = self.formula(source.rows, len(columns), lambda _, x: x[:, columns], source)
        if source.rows != rows:
            return self.formula(rows, source.width, lambda at, x: x.repeat(at.lengths, 0), source)
        return source

    def operand(self, view: View, rows: Rows | None = None, dtype: Any = np.float32) -> Source:
        """The view as contiguous rows that a kernel can read. Only with `rows`, a constant."""
        source = view.source
        if isinstance(source, Constant):
            require(rows is not None)
            return Constant(np.ascontiguousarray(view.values.ravel(), dtype))
        rows = rows or source.rows
        require(rows in (Rows.SAMPLE, Rows.TOKEN))
        result: Source = self.once(
            (source, view.columns.tobytes(), rows, dtype), lambda: self._operand(view, rows, dtype)
        )
        return result

    def _operand(self, view: View, rows: Rows, dtype: Any) -> Source:
        if isinstance(view.source, Buffer):
            require(view.source.rows == rows and dtype == np.float32)
            return view.source if view.is_whole else self._copy(view.source, view.columns)
        formula = self.as_formula(view, rows)

        def contiguous(piece: Any, x: Array) -> Array:
            count = piece.tokens if rows == Rows.TOKEN else len(piece.lengths)
            # The kernel will read this many, unchecked.
            return np.ascontiguousarray(x, dtype).reshape(count, formula.width)

        itemsize = np.dtype(dtype).itemsize
        self.formulas.append(Formula(rows, formula.width, contiguous, (formula,), itemsize))
        return self.formulas[-1]

    def _copy(self, source: Source, columns: Array) -> Buffer:
        return self.emit(rowwise.select(columns), [source], source.rows, columns.size)

    def emit(self, operation: Operation, reads: Sequence[Source], rows: Rows, width: int) -> Buffer:
        """An instruction that writes one buffer of floats."""
        self.add(TracedOp(operation, self.name, tuple(reads), (Buffer(rows, width),)))
        return self.steps[-1].writes[0]

    def add(self, step: TracedOp) -> None:
        self._spend(sum(buffer.width for buffer in step.writes))
        self.steps.append(step)
        self.producers |= dict.fromkeys(step.writes, step)

    def output(self, spec: TensorSpec) -> TracedOutput:
        view, self.name = self[spec.name], spec.name
        source = self.operand(view)
        leading = self.has_sequences + (source.rows == Rows.TOKEN)
        shape = fixed(view.shape[leading:])
        expected = (1,) * self.has_sequences + (Axis.TOKEN,) * (source.rows == Rows.TOKEN)
        require(spec.dtype == np.float32 and view.shape == (*expected, *shape))
        require(spec.shape is None or len(spec.shape) == len(view.shape))
        # Each output has a buffer of its own.
        if (
            not isinstance(source, Buffer)
            or self.once(("output", source), lambda: spec) is not spec
        ):
            source = self._copy(source, np.arange(math.prod(shape)))
        return TracedOutput(source, shape)
