"""Interleaved medians, and the core's dot-product peak."""

import statistics
from time import perf_counter

import numba
from llvmlite import binding, ir

from sparse8.kernels import ISA
from sparse8.kernels.compiler.primitive import nothing, primitive

binding.initialize_native_asmparser()

ROUNDS = 9
BURST_SECONDS = 2e-3


def medians(calls, rounds=ROUNDS):
    """Seconds a call. Contenders take turns, and a short call first warms its caches."""
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, int(BURST_SECONDS / _burst(call, 1)))
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if repeats[name] > 1 or not times[name] or times[name][-1] < 5 * BURST_SECONDS:
                call()
            times[name].append(_burst(call, repeats[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def _burst(call, repeats):
    start = perf_counter()
    for _ in range(repeats):
        call()
    return (perf_counter() - start) / repeats


#: The fastest 8-bit dot product of each path. Without VNNI it saturates, so we can't use it.
PEAK_INSTRUCTIONS = {
    "avx512vnni": "vpdpbusd %zmm14, %zmm15, %zmm{0}",
    "avxvnni": "$(vex$) vpdpbusd %ymm14, %ymm15, %ymm{0}",
    "avx512": "vpmaddubsw %zmm14, %zmm15, %zmm13; vpmaddwd %zmm14, %zmm13, %zmm13; "
    "vpaddd %zmm13, %zmm{0}, %zmm{0}",
    "avx2": "vpmaddubsw %ymm14, %ymm15, %ymm13; vpmaddwd %ymm14, %ymm13, %ymm13; "
    "vpaddd %ymm13, %ymm{0}, %ymm{0}",
    "neon": "sdot v{0}.4s, v14.16b, v15.16b",
}
_CHAINS, _LOOPS = 12, 100_000


@primitive(nothing)
def _independent_dots(codegen):
    text = "\n".join(PEAK_INSTRUCTIONS[ISA.name].format(chain) for chain in range(_CHAINS))
    register = "v" if ISA.name == "neon" else "xmm"
    clobbers = ",".join(f"~{{{register}{number}}}" for number in range(14))
    codegen.builder.asm(ir.FunctionType(ir.VoidType(), []), text, clobbers, [], True)


@numba.njit
def peak_loop():
    for _ in range(_LOOPS):
        _independent_dots()


PEAK_LOOP_MACS = _LOOPS * _CHAINS * 4 * ISA.lanes
