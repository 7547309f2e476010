"""`python -m sparse8.kernels.prebuild DIR` compiles every CPU path that this architecture has.

A process with `SPARSE8_PREBUILT=DIR` then starts without compiling, on any model of CPU.
"""

import os
import platform
import subprocess
import sys

from sparse8.kernels.isa import PATHS, baseline_environment

_VECTOR_PATHS = {"x86_64": ("avx512vnni", "avxvnni", "avx512", "avx2"), "aarch64": ("neon",)}


def prebuild(directory: str) -> None:
    inherited = {name: value for name, value in os.environ.items() if name != "SPARSE8_PREBUILT"}
    for name in (*_VECTOR_PATHS.get(platform.machine(), ()), "portable"):
        target = baseline_environment(PATHS[name])
        subprocess.run(
            [sys.executable, "-c", "import sparse8.kernels as k; k.warm_up()"],
            env=inherited | target | {"SPARSE8_ISA": name, "SPARSE8_CACHE_DIR": directory},
            check=True,
        )


if __name__ == "__main__":
    prebuild(sys.argv[1])
