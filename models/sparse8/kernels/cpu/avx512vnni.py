"""AVX-512 with VNNI: Cascade Lake, Zen 4 and later."""

from sparse8.kernels.cpu.isa_interface import CpuPath
from sparse8.kernels.cpu.x86 import X86_64_V4, dot_vnni, pick_bytes, pick_of_32

AVX512_VNNI = CpuPath(
    name="avx512vnni",
    machine="x86_64",
    baseline="x86-64-v4",
    features=(*X86_64_V4, "avx512vnni"),
    lanes=16,
    streams=4,
    dot=dot_vnni,
    pick=pick_of_32,
    pick_bytes=pick_bytes,
    window=32,
    window_step=16,  # a cache line, so that no load straddles two
    bound_by_loads=True,
    signed_input=False,
    # With registers this wide, few rows lose too much without a layout of their own.
    most_memory=1.0,
    pick_cycles=0.35,
    byte_pick_cycles=0.6,
    bytes_a_cycle=48,
)
