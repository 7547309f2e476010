"""Cuts a program's steps into phases, and gives each buffer its place in memory."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from sparse8.kernels.compiler.pointers import CACHE_LINE
from sparse8.kernels.program import interpreter
from sparse8.kernels.program.instructions import (
    FIXED,
    GIVEN,
    IN_PIECE,
    IN_TILE,
    Instruction,
    Operand,
)
from sparse8.kernels.program.interpreter import Phase, ProgramRecord
from sparse8.runtime.network.compiled.tensors import Buffer, Constant, Rows, Source
from sparse8.runtime.network.compiled.trace import TracedOp
from sparse8.spec.values import Array


def phases_of(steps: Sequence[TracedOp]) -> list[list[TracedOp]]:
    """Neighbours that run on tiles of the same rows share one."""

    def kind(step: TracedOp) -> Any:
        return step.writes[0] if step.operation.parts else step.writes[0].rows

    return [list(group) for _, group in groupby(steps, kind)]


class _Space:
    """Places buffers by their bytes for one row. One that is freed serves the next of its size."""

    def __init__(self) -> None:
        self.row_bytes = 0
        self._free: dict[int, list[int]] = defaultdict(list)

    def take(self, size: int) -> int:
        if self._free[size]:
            return self._free[size].pop()
        self.row_bytes += size
        return self.row_bytes - size

    def free(self, size: int, offset: int) -> None:
        self._free[size].append(offset)


class MemoryPlan:
    """The interpreter's records. `given` lists the arrays that each call supplies."""

    def __init__(self, phases: Sequence[Sequence[TracedOp]], given: Sequence[Source]) -> None:
        self.phases = phases
        self._kept_alive: list[Array] = []
        self._places = {source: (GIVEN, index) for index, source in enumerate(given)}
        self._spaces = {IN_TILE: _Space(), IN_PIECE: _Space()}
        self._place_buffers()
        self._piece_row_bytes = self._spaces[IN_PIECE].row_bytes
        self._tile_row_bytes = self._spaces[IN_TILE].row_bytes
        self._head_bytes = 8 * len(given) + CACHE_LINE
        self.record = ProgramRecord.new(
            phases=self._kept(np.concatenate([self._phase(steps) for steps in phases])),
            work=interpreter.work.address,
            given_count=len(given),
            tile_row_bytes=self._tile_row_bytes,
        )

    def memory_bytes(self, tokens: int, threads: int, scratch_bytes: int) -> int:
        """What the interpreter needs for a piece."""
        tile_rows, piece_rows = interpreter.allotted_rows(tokens)
        for_threads = threads * (tile_rows * self._tile_row_bytes + scratch_bytes)
        return self._head_bytes + for_threads + piece_rows * self._piece_row_bytes

    def _place_buffers(self) -> None:
        """Threads are at different steps of a phase, so the piece's buffers last until its end."""
        last_use: dict[Source, tuple[int, TracedOp]] = {}
        for index, steps in enumerate(self.phases):
            last_use |= {x: (index, step) for step in steps for x in (*step.reads, *step.writes)}
        for index, steps in enumerate(self.phases):
            ended = []
            for step in steps:
                for buffer in step.writes:
                    if buffer not in self._places:
                        space = IN_TILE if last_use[buffer][0] == index else IN_PIECE
                        self._places[buffer] = space, self._spaces[space].take(_row_bytes(buffer))
                for x in dict.fromkeys((*step.reads, *step.writes)):
                    if isinstance(x, Buffer) and last_use[x][1] is step:
                        self._free(x, IN_TILE)
                        ended.append(x)
            for buffer in ended:
                self._free(buffer, IN_PIECE)

    def _free(self, buffer: Buffer, space: int) -> None:
        if self._places[buffer][0] == space:
            self._spaces[space].free(_row_bytes(buffer), self._places[buffer][1])

    def _kept(self, array: Array) -> Array:
        self._kept_alive.append(array)
        return array

    def _phase(self, steps: Sequence[TracedOp]) -> Array:
        return Phase.new(
            instructions=self._kept(np.concatenate([self._instruction(step) for step in steps])),
            count=len(steps),
            parts=steps[0].operation.parts,
            per_sample=steps[0].writes[0].rows == Rows.SAMPLE,
        )

    def _instruction(self, step: TracedOp) -> Array:
        operation = step.operation
        sources = *map(Constant, operation.constants), *step.reads, *step.writes
        return Instruction.new(
            stage=operation.stage.address,
            helpers=self._kept(np.array(operation.helpers, np.int64)),
            code=operation.code,
            number=operation.number,
            operands=self._kept(np.concatenate([self._operand(source) for source in sources])),
            operand_count=len(sources),
        )

    def _operand(self, source: Source) -> Array:
        if isinstance(source, Constant):
            space, offset, pitch = FIXED, source.values.ctypes.data, 0
        else:
            space, offset = self._places[source]
            pitch = 0 if source.rows == Rows.DISTANCE else source.width * source.itemsize
        per_sample = source.rows == Rows.SAMPLE
        return Operand.new(
            space=space, offset=offset, pitch=pitch, width=source.width, per_sample=per_sample
        )


def _row_bytes(buffer: Buffer) -> int:
    return -(-buffer.width * buffer.itemsize // 4) * 4
