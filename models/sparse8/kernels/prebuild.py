"""`python -m sparse8.kernels.prebuild DIR` compiles every CPU path that this architecture has.

A process with `SPARSE8_PREBUILT=DIR` then starts without compiling, on any model of CPU.
"""

import os
import subprocess
import sys

from sparse8.kernels import warm_up
from sparse8.kernels.compiler.jit import Kernel
from sparse8.kernels.cpu import PATHS, baseline_environment, machine


def prebuild(directory: str) -> None:
    inherited = {name: value for name, value in os.environ.items() if name != "SPARSE8_PREBUILT"}
    for name, path in PATHS.items():
        if path.machine not in (None, machine()):
            continue
        target = baseline_environment(path)
        subprocess.run(
            [sys.executable, "-c", "from sparse8.kernels.prebuild import build; build()"],
            env=inherited | target | {"SPARSE8_ISA": name, "SPARSE8_CACHE_DIR": directory},
            check=True,
        )


def build() -> None:
    """Fill the cache for this process's CPU path. Here, a write that fails is an error."""
    warm_up()
    for kernel in Kernel.registry:
        if kernel.cache().read() is None:
            sys.exit(f"error: {kernel.cache().path} could not be written")


if __name__ == "__main__":
    prebuild(sys.argv[1])
