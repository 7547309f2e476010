"""AVX-512 without VNNI: Skylake servers."""

from dataclasses import replace

from sparse8.kernels.cpu.avx512vnni import AVX512_VNNI
from sparse8.kernels.cpu.x86 import (
    X86_64_V4,
    dot_with_sign_trick,
    dot_without_saturating,
)

AVX512 = replace(
    AVX512_VNNI,
    name="avx512",
    features=X86_64_V4,
    dot=dot_with_sign_trick,
    bound_by_loads=False,
    small_dot=dot_without_saturating,
    panel_bytes=24 * 1024,
    dot_cycles=2.0,
    weight_cycles=1.3,
    pick_cycles=1.0,
)
