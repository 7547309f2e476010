"""AVX2 with VNNI: Alder Lake and later."""

from sparse8.kernels.cpu.isa_interface import CpuPath
from sparse8.kernels.cpu.x86 import X86_64_V3, dot_vnni, pick_bytes, pick_of_8

AVX_VNNI = CpuPath(
    name="avxvnni",
    machine="x86_64",
    baseline="x86-64-v3",
    features=(*X86_64_V3, "avxvnni"),
    lanes=8,
    streams=2,
    dot=dot_vnni,
    pick=pick_of_8,
    pick_bytes=pick_bytes,
    window=8,
    signed_input=False,
)
