"""Runs a program on one piece: some samples' tokens, packed end to end.

A phase is either a run of instructions that treat rows apart, or one that needs whole samples.
The first kind takes a tile of rows through all of its instructions, so what passes between them
stays in cache. Threads claim tiles, or parts of samples, and meet only at the end of a phase.

    memory   the given arrays' addresses | each thread's tile | each thread's scratch | the piece
"""

import numpy as np

from sparse8.kernels.compiler.atomics import fetch_add, peek
from sparse8.kernels.compiler.jit import Kernel, Stage, inlined
from sparse8.kernels.compiler.pointers import (
    Bytes,
    Longs,
    Struct,
    address_of,
    claim,
    invoke,
    line_up,
    local,
    local_record,
    retyped,
)
from sparse8.kernels.constants import MAX_TILE, OK
from sparse8.kernels.fork_join import HOLDS, run_parallel
from sparse8.kernels.program.instructions import (
    GIVEN,
    IN_PIECE,
    IN_TILE,
    MAX_OPERANDS,
    Instruction,
    Task,
)

#: Near the end of a phase threads claim this many rows, so that they finish close together.
_LAST_TILES = MAX_TILE // 2


class Phase(Struct):
    instructions: Instruction
    count: int
    #: The tasks for each sample. If 0, it runs on tiles of samples or of tokens.
    parts: int
    per_sample: int


class ProgramRecord(Struct):
    phases: Phase
    #: The address of `work`.
    work: int
    given_count: int
    #: Of all the buffers in a tile, for one row.
    tile_row_bytes: int


class _PhaseJob(Struct):
    #: Two counters for the threads that share it: the rows or tasks, and the tiles, claimed.
    claimed: int
    tiles_claimed: int
    phase: Phase
    total: int
    #: The threads that share the phase, and those that share each of its instructions.
    threads: int
    inner_threads: int
    mailbox: Longs
    starts: Longs
    longest: int
    given: Longs
    tiles: Bytes
    tile_rows: int
    tile_bytes: int
    scratch: Bytes
    scratch_bytes: int
    piece: Bytes
    piece_rows: int


_new_job, _new_task = local_record(_PhaseJob), local_record(Task)


@inlined
def allotted_rows(tokens: int) -> tuple[int, int]:
    """The rows of each buffer in a tile and in the piece. They keep buffers on cache lines."""
    rows = (tokens + 15) & -16
    return min(rows, MAX_TILE), rows


@inlined
def _run_instructions(jobs: _PhaseJob, tasks: Task, tile: Bytes, token: int, sample: int) -> int:
    job, task, phase = jobs[0], tasks[0], jobs[0].phase[0]
    for index in range(phase.count):
        task.instruction = phase.instructions + index
        instruction = task.instruction[0]
        for at in range(instruction.operand_count):
            operand = instruction.operands[at]
            address, row = operand.offset, sample if operand.per_sample else token
            if operand.space == IN_TILE:
                address = address_of(tile) + operand.offset * job.tile_rows
            elif operand.space == IN_PIECE:
                address = address_of(job.piece) + operand.offset * job.piece_rows
            elif operand.space == GIVEN:
                address = job.given[operand.offset]
            task.addresses[at] = address + (0 if operand.space == IN_TILE else row * operand.pitch)
        status = invoke(instruction.stage, tasks)
        if status != OK:
            return int(status)
    return OK


@Stage
def work(jobs: _PhaseJob) -> int:
    job, counters, tasks = jobs[0], retyped(jobs, np.int64), _new_task()
    task, parts, own = tasks[0], job.phase[0].parts, claim(counters + 1, 1)
    tile = job.tiles + own * job.tile_bytes
    task.addresses, task.scratch = (
        local(np.int64, MAX_OPERANDS),
        job.scratch + own * job.scratch_bytes,
    )
    task.longest, task.threads, task.mailbox = job.longest, job.inner_threads, job.mailbox
    status = OK
    while status == OK:
        is_ending = job.threads > 1 and job.total - peek(counters) < 2 * MAX_TILE * job.threads
        size = 1 if parts else _LAST_TILES if is_ending else MAX_TILE
        first = claim(counters, size)
        if first >= job.total:
            break
        token = sample = first
        task.rows = min(size, job.total - first)
        if parts:
            sample, task.part = first // parts, first % parts
            token = job.starts[sample]
            task.rows = job.starts[sample + 1] - token
        status = _run_instructions(jobs, tasks, tile, token, sample)
    return status


@Kernel
def give(memory: Longs, index: int, array: Bytes) -> None:
    memory[index] = address_of(array)


@Kernel
def run_phases(
    programs: ProgramRecord,
    first: int,
    last: int,
    memory: Longs,
    scratch_bytes: int,
    starts: Longs,
    samples: int,
    tokens: int,
    longest: int,
    mailbox: Longs,
    threads: int,
) -> int:
    """`starts` has each sample's first token, and then `tokens`. Returns a status."""
    program, jobs = programs[0], _new_job()
    job = jobs[0]
    job.mailbox, job.starts, job.longest, job.given = mailbox, starts, longest, memory
    job.tile_rows, job.piece_rows = allotted_rows(tokens)
    job.tiles = line_up(retyped(memory + program.given_count, np.uint8))
    job.tile_bytes, job.scratch_bytes = job.tile_rows * program.tile_row_bytes, scratch_bytes
    job.scratch = job.tiles + threads * job.tile_bytes
    job.piece = job.scratch + threads * scratch_bytes

    status = OK
    if threads > 1:
        fetch_add(mailbox + HOLDS, 1)
    for index in range(first, last):
        phase = program.phases[index]
        job.claimed, job.tiles_claimed, job.phase = 0, 0, program.phases + index
        job.total = (
            samples * phase.parts if phase.parts else samples if phase.per_sample else tokens
        )
        # One tile can't be shared, but each of its layers can.
        is_one_tile = not phase.parts and job.total <= MAX_TILE
        job.threads, job.inner_threads = (1, threads) if is_one_tile else (threads, 1)
        status = run_parallel(mailbox, program.work, retyped(jobs, np.uint8), job.threads)
        if status != OK:
            break
    if threads > 1:
        fetch_add(mailbox + HOLDS, -1)
    return status
