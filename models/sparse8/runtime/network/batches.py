"""Runs a batch in pieces, so that time and memory follow its real tokens."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sparse8.errors import StateError, TensorError, shown
from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime.network.compiled import Piece, Program
from sparse8.runtime.network.compiled.tensors import Rows
from sparse8.runtime.network.limits import OPTIMISM, CallBudget
from sparse8.runtime.network.profiling import Stopwatch
from sparse8.spec.network import NetworkState, TensorSpec
from sparse8.spec.values import Array

#: For each thread. What passes between a piece's phases should stay in cache beside the weights.
PIECE_TOKENS = 512
_PIECE_ROWS = 4096
Arrays = dict[str, Array]


def run_rows(
    program: Program, inputs: Arrays, rows: int, budget: CallBudget, watch: Stopwatch | None
) -> Arrays | None:
    """Where each sample is one row. None if a value was out of range."""
    if budget.is_limited:
        row_bytes = sum(4 * output.buffer.width for output in program.outputs.values())
        budget.reserve(rows * row_bytes, rows * program.seconds_a_token / _best_speedup())
    outputs = {name: np.empty((rows, *x.shape), np.float32) for name, x in program.outputs.items()}
    if 0 < rows <= _PIECE_ROWS:
        is_done = program.run(Piece(inputs, rows), [*outputs.values()], budget, watch)
        return outputs if is_done else None
    for first in range(0, rows, _PIECE_ROWS):
        cut = slice(first, first + _PIECE_ROWS)
        piece = Piece({name: x[cut] for name, x in inputs.items()}, min(_PIECE_ROWS, rows - first))
        if not program.run(piece, [y[cut] for y in outputs.values()], budget, watch):
            return None
    return outputs


class _OutputShape(NamedTuple):
    is_per_token: bool
    #: After the axes of the samples and the tokens.
    rest: tuple[int, ...]
    dtype: np.dtype[np.generic]


class PaddedBatches:
    """Gives each sample the answer that it would get alone, without the padding at its end.

    If the model's metadata names the mask, that is its definition, and masked places of an output
    are zeros. If a proof found it, the graph gives those answers anyway.
    """

    def __init__(self, state: NetworkState, mask: str) -> None:
        self.mask, self._is_stored = mask, state.metadata.padding_mask is not None
        specs = {spec.name: spec for spec in state.inputs}
        if mask not in specs or specs[mask].shape != (None, None):
            raise StateError(
                f"the padding mask is {shown(mask)}; it must name an input with two free dimensions"
            )
        self._dimensions = specs[mask].dimension(0), specs[mask].dimension(1)
        for spec in state.inputs:
            if self._free_dimensions(spec) != self._dimensions:
                raise StateError(
                    f"with a padding mask, the input {shown(spec.name)} must have the mask's two "
                    "free dimensions first, and no other"
                )
        self._outputs = {spec.name: self._output_shape(spec) for spec in state.outputs}

    @staticmethod
    def _free_dimensions(spec: TensorSpec) -> tuple[str, ...] | None:
        """None unless they come first."""
        count = (spec.shape or ()).count(None)
        if spec.shape is None or None in spec.shape[count:]:
            return None
        return tuple(map(spec.dimension, range(count)))

    def _output_shape(self, spec: TensorSpec) -> _OutputShape:
        free = self._free_dimensions(spec)
        if not free or free not in (self._dimensions, self._dimensions[:1]):
            raise StateError(
                f"with a padding mask, the output {shown(spec.name)} must have the mask's first "
                "dimension or both, and then fixed sizes"
            )
        rest = tuple(size for size in spec.shape or () if size is not None)
        return _OutputShape(len(free) == 2, rest, spec.dtype)

    def fits(self, program: Program) -> bool:
        """Whether its outputs have the shapes that the graph declares."""
        return all(
            self._outputs[name][:2] == (output.buffer.rows == Rows.TOKEN, output.shape)
            for name, output in program.outputs.items()
        )

    def run(
        self,
        inputs: Arrays,
        names: tuple[str, ...],
        program: Program | None,
        run_steps: Callable[[Arrays], Arrays],
        budget: CallBudget,
        watch: Stopwatch | None,
    ) -> Arrays:
        mask = inputs[self.mask]
        shapes = {name: self._outputs[name] for name in names}
        sizes = {name: (*mask.shape[: 1 + x.is_per_token], *x.rest) for name, x in shapes.items()}
        if budget.is_limited:
            nbytes = sum(math.prod(sizes[name]) * x.dtype.itemsize for name, x in shapes.items())
            seconds = np.count_nonzero(mask) * program.seconds_a_token if program else 0
            budget.reserve(nbytes, seconds / _best_speedup())
        if program and 0 < mask.size <= PIECE_TOKENS and (mask == 1).all():
            # A query is packed already, and so short that gathering its tokens would show.
            piece = _unpadded_piece(*mask.shape)._replace(inputs=inputs)
            if results := self._run_piece(program, piece, budget, watch):
                return {name: results[name].reshape(sizes[name]) for name in names}
        outputs = {name: np.zeros(sizes[name], x.dtype) for name, x in shapes.items()}
        if not mask.size:
            return outputs if self._is_stored else run_steps(inputs)

        lengths, is_plain = self._lengths(mask)
        if program:
            for samples in _pieces(np.flatnonzero(is_plain), lengths):
                # One sample's fault must not change how its neighbours are computed.
                if not self._run_packed(program, inputs, samples, lengths, outputs, budget, watch):
                    for one in samples[:, None]:
                        is_plain[one] = self._run_packed(
                            program, inputs, one, lengths, outputs, budget, watch
                        )
            if is_plain.all():
                return outputs
            lengths[is_plain] = 0
        # One at a time, as ONNX Runtime's last bits depend on the batch.
        for sample in np.flatnonzero(lengths).tolist():
            alone = {name: x[sample : sample + 1, : lengths[sample]] for name, x in inputs.items()}
            self._store(run_steps(alone), sample, alone[self.mask][0], outputs)
        return outputs

    def _lengths(self, mask: Array) -> tuple[Array, Array]:
        """The tokens to run of each sample, and whether it has some, with a mask of 1 for all."""
        is_real = mask != 0
        ends = mask.shape[1] - is_real[:, ::-1].argmax(1)
        is_plain = (mask == 1).sum(1) == ends
        if self._is_stored:
            return ends * is_real.any(1), is_plain
        return np.where(is_plain, ends, mask.shape[1]), is_plain

    def _run_packed(
        self,
        program: Program,
        inputs: Arrays,
        samples: Array,
        lengths: Array,
        outputs: Arrays,
        budget: CallBudget,
        watch: Stopwatch | None,
    ) -> bool:
        piece = _piece_of(lengths[samples])
        places = samples.repeat(piece.lengths), piece.positions
        packed = {name: x[places] for name, x in inputs.items() if name != self.mask}
        if not (results := self._run_piece(program, piece._replace(inputs=packed), budget, watch)):
            return False
        for name, output in outputs.items():
            output[places if self._outputs[name].is_per_token else samples] = results[name]
        return True

    def _run_piece(
        self, program: Program, piece: Piece, budget: CallBudget, watch: Stopwatch | None
    ) -> Arrays | None:
        tokens, samples = piece.tokens, len(piece.lengths)
        results = {
            name: np.empty((tokens if x.is_per_token else samples, *x.rest), np.float32)
            for name, x in self._outputs.items()
        }
        return results if program.run(piece, [*results.values()], budget, watch) else None

    def _store(
        self, results: Mapping[str, Array], sample: int, mask: Array, outputs: Arrays
    ) -> None:
        for name, output in outputs.items():
            is_per_token, row = self._outputs[name].is_per_token, output[sample : sample + 1]
            target = row[:, : len(mask)] if is_per_token else row
            if results[name].shape != target.shape:
                raise TensorError(
                    f"for one sample, the output {shown(name)} has shape "
                    f"{list(results[name].shape)}, but the graph declares {list(target.shape)}"
                )
            target[...] = results[name]
            if is_per_token and self._is_stored:
                target[0, mask == 0] = 0


def _piece_of(lengths: Array) -> Piece:
    """Without its inputs."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
    return Piece({}, len(positions), lengths, starts, positions, int(lengths.max()))


@lru_cache(maxsize=PIECE_TOKENS)
def _unpadded_piece(samples: int, length: int) -> Piece:
    return _piece_of(np.full(samples, length))


def _best_speedup() -> int:
    return THREAD_POOL.count * OPTIMISM


def _pieces(samples: Array, lengths: Array) -> Iterator[Array]:
    """Runs of these samples, with about equal numbers of tokens."""
    ends, most = lengths[samples].cumsum(), PIECE_TOKENS * THREAD_POOL.count
    if len(samples) and ends[-1] <= most:
        yield samples
    elif len(samples):
        size = ends[-1] / -(-ends[-1] // most)
        indices = (ends - lengths[samples] / 2) // size
        yield from np.split(samples, np.flatnonzero(np.diff(indices)) + 1)
