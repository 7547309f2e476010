"""The table of CPU paths, and the choice of one."""

import os
import platform

from numba.core import codegen, config

from sparse8.errors import ParameterError, shown
from sparse8.kernels.cpu.avx2 import AVX2
from sparse8.kernels.cpu.avx512 import AVX512
from sparse8.kernels.cpu.avx512vnni import AVX512_VNNI
from sparse8.kernels.cpu.avxvnni import AVX_VNNI
from sparse8.kernels.cpu.isa_interface import CpuPath
from sparse8.kernels.cpu.neon import NEON
from sparse8.kernels.cpu.portable import PORTABLE

#: Fastest first.
PATHS = {path.name: path for path in (AVX512_VNNI, AVX_VNNI, AVX512, AVX2, NEON, PORTABLE)}


def machine() -> str:
    """The architecture, by its name on Linux."""
    name = platform.machine().lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def _host_features() -> str:
    if platform.system() == "Darwin" and machine() == NEON.machine:
        # LLVM lists no features there. It takes them from the CPU's name, and every such Mac
        # has the dot product.
        return ",".join(f"+{feature}" for feature in NEON.features)
    return str(codegen.get_host_cpu_features())


def available() -> list[str]:
    """The paths that the CPU that Numba compiles for can run, fastest first."""
    features = config.CPU_FEATURES
    flags = (_host_features() if features is None else features).split(",")
    return [name for name, path in PATHS.items() if all(f"+{f}" in flags for f in path.features)]


def baseline_environment(path: CpuPath) -> dict[str, str]:
    """The variables that make Numba compile for every CPU that has `path`, not just this one."""
    features = ",".join(f"+{feature}" for feature in path.features)
    return {"NUMBA_CPU_NAME": path.baseline, "NUMBA_CPU_FEATURES": features}


def _choose() -> CpuPath:
    names = available()
    name = os.environ.get("SPARSE8_ISA") or names[0]
    if name not in names:
        raise ParameterError(
            f"SPARSE8_ISA is {shown(name)}; on this CPU it must be one of {', '.join(names)}"
        )
    return PATHS[name]


ISA = _choose()
