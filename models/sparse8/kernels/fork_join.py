"""Fork-join parallelism in compiled code: it needs no GIL, and takes about a microsecond.

One caller at a time locks the mailbox. It offers a slot for each worker thread, works itself,
withdraws the slots that are left, and waits for the workers that took one. So a worker that never
comes holds up nothing.
"""

from sparse8.kernels.compiler.atomics import exchange, fetch_add, peek, replace
from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.pointers import Bytes, Longs, address_of, at_address, invoke

#: The mailbox's words. The stage takes the record, and `YIELD` gives the core to another thread.
#: `HOLDS` counts the callers that have more to share, for whom the workers stay awake.
LOCK, FREE_SLOTS, FINISHED, FAULTS, STAGE, RECORD, AWAKE, GENERATION, YIELD, HOLDS = range(10)
MAILBOX_WORDS = 10
#: A worker polls for a slot this often, for some tenths of a millisecond, before it goes to sleep.
_SPIN_COUNT = 600


@inlined
def run_parallel(mailbox: Longs, stage: int, record: Bytes, threads: int) -> int:
    """Call the stage on up to `threads` threads. Each works until nothing is left to claim.

    Returns 0, or the status of a thread that failed.
    """
    if threads == 1 or not replace(mailbox + LOCK, 0, 1):
        return int(invoke(stage, record))
    mailbox[STAGE], mailbox[RECORD], mailbox[FINISHED], mailbox[FAULTS] = (
        stage,
        address_of(record),
        0,
        0,
    )
    exchange(mailbox + FREE_SLOTS, threads - 1)
    status = invoke(stage, record)
    workers = threads - 1 - exchange(mailbox + FREE_SLOTS, 0)
    while peek(mailbox + FINISHED) < workers:
        invoke(mailbox[YIELD])
    status = status or mailbox[FAULTS]
    exchange(mailbox + LOCK, 0)
    return int(status)


@Kernel
def parallel_kernel(mailbox: Longs, stage: int, record: Bytes, threads: int) -> int:
    return run_parallel(mailbox, stage, record, threads)


@Kernel
def worker_loop(mailbox: Longs) -> None:
    """Take slots until none has been offered for a while. A generation of 0 ends it at once."""
    fetch_add(mailbox + AWAKE, 1)
    polls, generation = 0, peek(mailbox + GENERATION)
    while polls < _SPIN_COUNT and generation != 0:
        slots = peek(mailbox + FREE_SLOTS)
        if slots > 0 and replace(mailbox + FREE_SLOTS, slots, slots - 1):
            status = invoke(mailbox[STAGE], at_address(mailbox[RECORD]))
            if status != 0:
                exchange(mailbox + FAULTS, status)
            fetch_add(mailbox + FINISHED, 1)
            polls = 0
        else:
            invoke(mailbox[YIELD])
            polls = 0 if peek(mailbox + HOLDS) else polls + 1
        if peek(mailbox + GENERATION) != generation:
            polls, generation = 0, peek(mailbox + GENERATION)
    fetch_add(mailbox + AWAKE, -1)
