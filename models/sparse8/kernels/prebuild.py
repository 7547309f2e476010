"""`python -m sparse8.kernels.prebuild DIR` compiles every CPU path that this architecture has.

A process with `SPARSE8_PREBUILT=DIR` then starts without compiling, on any model of CPU.
"""

import os
import platform
import subprocess
import sys

from sparse8.kernels.cpu import PATHS, baseline_environment


def prebuild(directory: str) -> None:
    inherited = {name: value for name, value in os.environ.items() if name != "SPARSE8_PREBUILT"}
    for name, path in PATHS.items():
        if path.machine not in (None, platform.machine()):
            continue
        target = baseline_environment(path)
        subprocess.run(
            [sys.executable, "-c", "import sparse8.kernels as k; k.warm_up()"],
            env=inherited | target | {"SPARSE8_ISA": name, "SPARSE8_CACHE_DIR": directory},
            check=True,
        )


if __name__ == "__main__":
    prebuild(sys.argv[1])
