"""Arm NEON with the dot-product extension."""

from sparse8.kernels.compiler import llvm
from sparse8.kernels.compiler.llvm import I8, I32, I64, Builder, Value
from sparse8.kernels.cpu.isa_interface import CpuPath


def _dot(builder: Builder, sums: Value, x: Value, weights: Value) -> Value:
    x, weights = llvm.view(builder, x, I8), llvm.view(builder, weights, I8)
    return llvm.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, x, weights)


def _pick(builder: Builder, address: Value, indices: Value) -> Value:
    # `tbl` picks bytes, so index i becomes the bytes 4i, 4i + 1, 4i + 2 and 4i + 3.
    spread = builder.mul(indices, llvm.filled(indices.type, 0x04040404))
    picks = llvm.view(builder, builder.add(spread, llvm.filled(indices.type, 0x03020100)), I8)
    low, high = (llvm.read(builder, builder.gep(address, [I64(at)]), picks.type) for at in (0, 4))
    picked = llvm.call(builder, "llvm.aarch64.neon.tbl2.v16i8", picks.type, low, high, picks)
    return llvm.view(builder, picked, I32)


def _pick_bytes(builder: Builder, window: Value, indices: Value) -> Value:
    return llvm.call(builder, "llvm.aarch64.neon.tbl1.v16i8", indices.type, window, indices)


NEON = CpuPath(
    name="neon",
    machine="aarch64",
    baseline="generic",
    features=("neon", "dotprod"),
    lanes=4,
    streams=4,
    dot=_dot,
    pick=_pick,
    pick_bytes=_pick_bytes,
    window=8,
)
