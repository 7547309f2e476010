"""Loads and calls an uploaded network once, in a child process, before the server trusts it."""

import sys
from contextlib import suppress
from pathlib import Path

from sparse8 import formats, runtime
from sparse8.errors import FormatError, LimitError, Sparse8Error, option

# Besides one call's tensors: the libraries, and the copies that loading makes of the file.
_SPARE_BYTES, _FILE_COPIES = 2**30, 8
_CALL_SECONDS = 1.0


def try_network(stored: bytes, max_call_bytes: int) -> None:
    state = formats.read_back(stored)
    runtime.set_num_threads(1)
    _limit_growth(max_call_bytes + _FILE_COPIES * len(stored) + _SPARE_BYTES)
    try:
        network = runtime.build(state, max_call_bytes)
        assert isinstance(network, runtime.Network)
    except LimitError as error:
        raise FormatError(
            f"loading failed: {error}, which {option('max_call_bytes')} sets"
        ) from None
    # This looks only for a crash. Made-up inputs may be refused where real ones would not be.
    with suppress(Sparse8Error, MemoryError):
        network.execute(network.plan(runtime.sample_inputs(network)), _CALL_SECONDS)


def _limit_growth(size: int) -> None:
    """Make an allocation fail before the system has to end a process. Only Linux can."""
    if sys.platform == "linux":
        import resource

        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        wanted = data_pages * resource.getpagesize() + size
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or wanted < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
