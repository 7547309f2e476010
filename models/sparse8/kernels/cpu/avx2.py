"""AVX2 without VNNI: Haswell, Zen and later."""

from sparse8.kernels.cpu.isa_interface import CpuPath
from sparse8.kernels.cpu.x86 import (
    X86_64_V3,
    dot_with_sign_trick,
    dot_without_saturating,
    pick_bytes,
    pick_of_8,
)

AVX2 = CpuPath(
    name="avx2",
    machine="x86_64",
    baseline="x86-64-v3",
    features=X86_64_V3,
    lanes=8,
    streams=2,
    dot=dot_with_sign_trick,
    pick=pick_of_8,
    pick_bytes=pick_bytes,
    window=8,
    signed_input=False,
    small_dot=dot_without_saturating,
    panel_bytes=24 * 1024,
    dot_cycles=1.2,
    weight_cycles=0.9,
    shared_load_cycles=0.25,
)
