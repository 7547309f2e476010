"""The records of a program, and how an instruction's stage finds its operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparse8.kernels.compiler.jit import Stage, inlined
from sparse8.kernels.compiler.pointers import Bytes, Float32, Longs, Struct, at_address, retyped
from sparse8.spec.values import Array

#: Where an operand lies: at a fixed address, in a thread's tile, in the memory of a whole piece,
#: or in an array that the caller gives.
FIXED, IN_TILE, IN_PIECE, GIVEN = range(4)
MAX_OPERANDS = 6


class Operand(Struct):
    space: int
    #: By its space: an address, the bytes a row of the buffers before it, or an array's index.
    offset: int
    #: The bytes from one row to the next, and the elements in a row.
    pitch: int
    width: int
    #: Whether it has a row for each sample, and not for each token.
    per_sample: int


class Instruction(Struct):
    stage: int
    #: What these mean is up to the stage.
    helpers: Longs
    code: int
    number: Float32
    #: Its inputs, and then its outputs.
    operands: Operand
    operand_count: int


class Task(Struct):
    """One instruction on one tile of rows, or on one part of one sample."""

    instruction: Instruction
    #: Of each operand's first row.
    addresses: Longs
    rows: int
    part: int
    #: The tokens of the piece's longest sample.
    longest: int
    #: It may share its work among `threads`, and has scratch memory for each of them.
    threads: int
    mailbox: Longs
    scratch: Bytes


class Operation(NamedTuple):
    """What an instruction does, apart from its operands. The stage takes a `Task`."""

    #: As a profile names it.
    kind: str
    stage: Stage
    helpers: tuple[int, ...] = ()
    code: int = 0
    number: float = 0
    #: Operands that come before the others, and never change.
    constants: tuple[Array, ...] = ()
    owns_constants: bool = False
    #: The tasks for each sample, or 0 if it runs on tiles of rows.
    parts: int = 0
    #: For each thread, by the tokens of the longest sample.
    scratch_bytes: Callable[[int], int] | None = None
    #: Rough times on one thread: for each row, and for each pair of a sample's tokens.
    seconds_a_row: float = 0
    seconds_a_pair: float = 0


@inlined
def bytes_of(tasks: Task, operand: int) -> Any:
    return at_address(tasks[0].addresses[operand])


@inlined
def floats_of(tasks: Task, operand: int) -> Any:
    return retyped(bytes_of(tasks, operand), np.float32)


@inlined
def width_of(tasks: Task, operand: int) -> Any:
    return tasks[0].instruction[0].operands[operand].width
