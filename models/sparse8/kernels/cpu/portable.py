"""Plain LLVM vectors, which compile for any little-endian CPU."""

from sparse8.kernels.compiler import llvm
from sparse8.kernels.compiler.llvm import I16, I32, Builder, Value
from sparse8.kernels.cpu.isa_interface import CpuPath


def _halves(builder: Builder, vector: Value) -> tuple[Value, Value]:
    """The low and the high half of each element, sign-extended."""
    shift = llvm.filled(vector.type, vector.type.element.width // 2)
    return builder.ashr(builder.shl(vector, shift), shift), builder.ashr(vector, shift)


def _dot(builder: Builder, sums: Value, x: Value, weights: Value) -> Value:
    operands = (_halves(builder, llvm.view(builder, each, I16)) for each in (x, weights))
    for left, right in zip(*operands, strict=True):
        for products in _halves(builder, llvm.view(builder, builder.mul(left, right), I32)):
            sums = builder.add(sums, products)
    return sums


def _pick(builder: Builder, address: Value, indices: Value) -> Value:
    picked = indices
    for lane in map(I32, range(indices.type.count)):
        group = llvm.read(
            builder, builder.gep(address, [builder.extract_element(indices, lane)]), I32
        )
        picked = builder.insert_element(picked, group, lane)
    return picked


def _pick_bytes(builder: Builder, window: Value, indices: Value) -> Value:
    picked = indices
    for at in map(I32, range(indices.type.count)):
        byte = builder.extract_element(window, builder.extract_element(indices, at))
        picked = builder.insert_element(picked, byte, at)
    return picked


PORTABLE = CpuPath(
    name="portable",
    machine=None,
    baseline="generic",
    features=(),
    lanes=4,
    streams=2,
    dot=_dot,
    pick=_pick,
    pick_bytes=_pick_bytes,
    window=256,
    panel_bytes=24 * 1024,
    dot_cycles=4.0,
    weight_cycles=1.0,
    pick_cycles=3.0,
    byte_pick_cycles=16.0,
)
