"""Hands a stage to the threads that wait for one, without the GIL and in about a microsecond.

One caller at a time holds the board. It offers seats, works itself, withdraws the seats that are
left, and waits for the helpers that took one. So a helper that never comes holds up nothing.
"""

from sparse8.kernels.compiler.atomics import exchange, fetch_add, peek, replace
from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.memory import Bytes, Longs, address_of, at_address, invoke

#: The board's words. The stage takes the record, and `YIELD` gives the core to another thread.
HELD, SEATS, FINISHED, FAULTS, STAGE, RECORD, AWAKE, SUMMONS, YIELD = range(9)
BOARD_WORDS = 9
#: A helper looks for a seat this often, for some tenths of a millisecond, before it goes to sleep.
_PATIENCE = 600


@inlined
def share(board: Longs, stage: int, record: Bytes, threads: int) -> int:
    """Call the stage on up to `threads` threads. Each works until nothing is left to claim.

    Returns 0, or the status of a thread that failed.
    """
    if threads == 1 or not replace(board + HELD, 0, 1):
        return int(invoke(stage, record))
    board[STAGE], board[RECORD], board[FINISHED], board[FAULTS] = stage, address_of(record), 0, 0
    exchange(board + SEATS, threads - 1)
    status = invoke(stage, record)
    helpers = threads - 1 - exchange(board + SEATS, 0)
    while peek(board + FINISHED) < helpers:
        invoke(board[YIELD])
    status = status or board[FAULTS]
    exchange(board + HELD, 0)
    return int(status)


@Kernel
def share_stage(board: Longs, stage: int, record: Bytes, threads: int) -> int:
    return share(board, stage, record, threads)


@Kernel
def help_out(board: Longs) -> None:
    """Take seats until none has been offered for a while. A summons of 0 dismisses at once."""
    fetch_add(board + AWAKE, 1)
    looks, summons = 0, peek(board + SUMMONS)
    while looks < _PATIENCE and summons != 0:
        seats = peek(board + SEATS)
        if seats > 0 and replace(board + SEATS, seats, seats - 1):
            status = invoke(board[STAGE], at_address(board[RECORD]))
            if status != 0:
                exchange(board + FAULTS, status)
            fetch_add(board + FINISHED, 1)
            looks = 0
        else:
            invoke(board[YIELD])
            looks += 1
        if peek(board + SUMMONS) != summons:
            looks, summons = 0, peek(board + SUMMONS)
    fetch_add(board + AWAKE, -1)
