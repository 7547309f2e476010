"""Float operators that run between a network's layers. Their last bits depend on the CPU path."""

from typing import Any

from sparse8.kernels.compiler.jit import Kernel, Stage
from sparse8.kernels.compiler.memory import Bytes, invoke
from sparse8.kernels.threads import TEAM


@Kernel
def _enter(address: int, record: Bytes) -> int:
    return int(invoke(address, record))


def share(stage: Stage, record: Any, threads: int) -> int:
    if threads == 1:
        return int(_enter.call(stage.address, record))
    return max(TEAM.share(lambda: _enter.call(stage.address, record), threads))
