"""Hands a stage to the threads that wait for one, without the GIL and in about a microsecond.

One caller at a time holds the mailbox. It offers seats, works itself, withdraws the seats that are
left, and waits for the helpers that took one. So a helper that never comes holds up nothing.
"""

from sparse8.kernels.compiler.atomics import exchange, fetch_add, peek, replace
from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.pointers import Bytes, Longs, address_of, at_address, invoke

#: The mailbox's words. The stage takes the record, and `YIELD` gives the core to another thread.
HELD, SEATS, FINISHED, FAULTS, STAGE, RECORD, AWAKE, GENERATION, YIELD = range(9)
MAILBOX_WORDS = 9
#: A helper looks for a seat this often, for some tenths of a millisecond, before it goes to sleep.
_PATIENCE = 600


@inlined
def run_parallel(mailbox: Longs, stage: int, record: Bytes, threads: int) -> int:
    """Call the stage on up to `threads` threads. Each works until nothing is left to claim.

    Returns 0, or the status of a thread that failed.
    """
    if threads == 1 or not replace(mailbox + HELD, 0, 1):
        return int(invoke(stage, record))
    mailbox[STAGE], mailbox[RECORD], mailbox[FINISHED], mailbox[FAULTS] = (
        stage,
        address_of(record),
        0,
        0,
    )
    exchange(mailbox + SEATS, threads - 1)
    status = invoke(stage, record)
    helpers = threads - 1 - exchange(mailbox + SEATS, 0)
    while peek(mailbox + FINISHED) < helpers:
        invoke(mailbox[YIELD])
    status = status or mailbox[FAULTS]
    exchange(mailbox + HELD, 0)
    return int(status)


@Kernel
def parallel_kernel(mailbox: Longs, stage: int, record: Bytes, threads: int) -> int:
    return run_parallel(mailbox, stage, record, threads)


@Kernel
def worker_loop(mailbox: Longs) -> None:
    """Take seats until none has been offered for a while. A summons of 0 dismisses at once."""
    fetch_add(mailbox + AWAKE, 1)
    looks, summons = 0, peek(mailbox + GENERATION)
    while looks < _PATIENCE and summons != 0:
        seats = peek(mailbox + SEATS)
        if seats > 0 and replace(mailbox + SEATS, seats, seats - 1):
            status = invoke(mailbox[STAGE], at_address(mailbox[RECORD]))
            if status != 0:
                exchange(mailbox + FAULTS, status)
            fetch_add(mailbox + FINISHED, 1)
            looks = 0
        else:
            invoke(mailbox[YIELD])
            looks += 1
        if peek(mailbox + GENERATION) != summons:
            looks, summons = 0, peek(mailbox + GENERATION)
    fetch_add(mailbox + AWAKE, -1)
