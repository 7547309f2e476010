"""The operations on whole registers of groups, in the chosen CPU path's instructions."""

from typing import Any

from llvmlite import ir
from numba.core import types

from sparse8.kernels.compiler import llvm
from sparse8.kernels.compiler.llvm import I8, I32, I64, Value
from sparse8.kernels.compiler.primitive import Argument, Codegen, like_first, nothing, primitive
from sparse8.kernels.compiler.vector import Vector
from sparse8.kernels.cpu import ISA, x86

LANES = ISA.lanes
REGISTER = Vector(types.int32, LANES)
#: The most lanes that one blend takes without a mask register.
_BLENDED_LANES = 8
_IS_X86 = ISA.machine == "x86_64"


def _register(*_: Any) -> Vector:
    return REGISTER


@primitive(_register)
def zeros(codegen: Codegen) -> Value:
    return codegen.llvm_type(REGISTER)(None)


@primitive(_register)
def dot(codegen: Codegen, sums: Argument, x: Argument, weights: Argument) -> Value:
    """`sums` plus, in each lane, the dot product of a group of `x` and a group of `weights`."""
    return ISA.dot(codegen.builder, sums.value, x.value, weights.value)


def _dot_small(codegen: Codegen, sums: Argument, *operands: Argument) -> Value:
    values = [operand.value for operand in operands]
    factors = list(zip(values[::2], values[1::2], strict=True))
    if ISA.small_dot:
        return ISA.small_dot(codegen.builder, sums.value, factors)
    total = sums.value
    for x, weights in factors:
        total = ISA.dot(codegen.builder, total, x, weights)
    return total


@primitive(_register)
def dot_small(codegen: Codegen, sums: Argument, x: Argument, weights: Argument) -> Value:
    """`dot`, for weights so small that no 16-bit lane saturates. It never uses the sign trick."""
    return _dot_small(codegen, sums, x, weights)


@primitive(_register)
def dot_acc16(codegen: Codegen, sums: Argument, *two_steps: Argument) -> Value:
    """`dot_small` for the x and weights of two acc16 steps, widened once."""
    return _dot_small(codegen, sums, *two_steps)


@primitive(_register)
def pick_bytes(codegen: Codegen, window: Argument, indices: Argument) -> Value:
    """The byte `window[indices[i]]` in byte i, for indices below 16."""
    builder = codegen.builder
    sixteen = llvm.read(builder, window.value, ir.VectorType(I8, 16))
    picked = ISA.pick_bytes(builder, sixteen, llvm.view(builder, indices.value, I8))
    return llvm.view(builder, picked, I32)


@primitive(_register)
def nibbles(codegen: Codegen, register: Argument, half: Argument) -> Value:
    """The low four bits of each byte for `half` 0, the high four for 1."""
    builder = codegen.builder
    shift = llvm.splat(builder, builder.mul(codegen.cast(half, types.int32), I32(4)), LANES)
    return builder.and_(builder.lshr(register.value, shift), llvm.filled(shift.type, 0x0F0F0F0F))


@primitive(_register)
def gather(codegen: Codegen, base: Argument, offsets: Argument, repeats: Argument) -> Value:
    """In lane i, the group that fills the register at byte `offsets[i // repeats]` from `base`.

    Blending whole loads is quicker than inserting lanes, and than the gather instructions.
    """
    builder, each = codegen.builder, repeats.type.literal_value
    width = min(LANES, _BLENDED_LANES)
    parts = []
    for lane in range(0, LANES, each):
        # Loads set the pace, so four offsets share one.
        four = llvm.read(builder, builder.gep(offsets.value, [I32(lane // each & -4)]), I64)
        offset = builder.and_(builder.lshr(four, I64(lane // each % 4 * 16)), I64(0xFFFF))
        copies = llvm.read(builder, builder.gep(base.value, [offset]), ir.VectorType(I32, width))
        if lane % width == 0:
            parts.append(copies)
        else:
            picks = (at + width * (at >= lane % width) for at in range(width))
            blended = llvm.shuffle(builder, parts[-1], copies, picks)
            parts[-1] = x86.in_register(builder, blended) if _IS_X86 else blended
    return llvm.join(builder, parts)


@primitive(_register)
def first_lanes(codegen: Codegen, register: Argument, count: Argument) -> Value:
    """With zeros from lane `count` on."""
    builder, kind = codegen.builder, register.value.type
    limit = llvm.splat(builder, codegen.cast(count, types.int32), LANES)
    kept = builder.icmp_signed("<", kind(list(range(LANES))), limit)
    return builder.select(kept, register.value, kind(None))


@primitive(_register)
def pick(codegen: Codegen, window: Argument, indices: Argument) -> Value:
    """The group `window[indices[i]]` in lane i."""
    return ISA.pick(codegen.builder, window.value, indices.value)


@primitive(nothing)
def spread(codegen: Codegen, weights: Argument, source: Argument, count: Argument) -> None:
    """Fill each of `count` registers with one group from `source`."""
    builder, total = codegen.builder, count.type.literal_value
    for index in range(total):
        address = builder.gep(source.value, [I32(index)])
        if total % 4 or not ISA.bound_by_loads:
            weight = llvm.splat(builder, builder.load(address), LANES)
        else:
            if index % 4 == 0:
                four = llvm.read(builder, address, ir.VectorType(I32, 4))
                fours = llvm.shuffle(builder, four, four, (at % 4 for at in range(LANES)))
                fours = x86.in_register(builder, fours)
            picks = (at // 4 * 4 + index % 4 for at in range(LANES))
            weight = llvm.shuffle(builder, fours, fours, picks)
        builder.store(weight, builder.gep(weights.value, [I32(index)]))


@primitive(_register)
def low_bytes(codegen: Codegen, *four: Argument) -> Value:
    """In each lane, the group made of that lane's low byte in four registers."""
    builder, parts = codegen.builder, [each.value for each in four]
    for bits in (8, 16):
        low = llvm.filled(parts[0].type, 2**bits - 1)
        shift = llvm.filled(parts[0].type, bits)
        parts = [
            builder.or_(builder.and_(even, low), builder.shl(builder.and_(odd, low), shift))
            for even, odd in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


@primitive(nothing)
def transpose(codegen: Codegen, square: Argument) -> None:
    """Transpose LANES registers in place."""
    builder = codegen.builder
    slots = [builder.gep(square.value, [I32(index)]) for index in range(LANES)]
    rows = [builder.load(slot) for slot in slots]
    # Shuffles are cheapest within 128 bits, so transpose each 4x4 first and move those whole.
    for top in range(0, LANES, 4):
        upper = llvm.zipped(builder, rows[top], rows[top + 1], 1, 4)
        lower = llvm.zipped(builder, rows[top + 2], rows[top + 3], 1, 4)
        for half in (0, 1):
            at = top + 2 * half
            rows[at : at + 2] = llvm.zipped(builder, upper[half], lower[half], 2, 4)
    quarters = range(LANES // 2)
    for _ in range((LANES // 4).bit_length() - 1):
        before = rows.copy()
        for index in quarters:
            top = index // 4 * 8 + index % 4
            for odd in (0, 1):
                picks = (at for at in range(2 * LANES) if at // 4 % 2 == odd)
                rows[index + odd * LANES // 2] = llvm.shuffle(
                    builder, before[top], before[top + 4], picks
                )
    for slot, row in zip(slots, rows, strict=True):
        builder.store(row, slot)


@primitive(nothing)
def interleave(codegen: Codegen, groups: Argument, *columns: Argument) -> None:
    """Fill registers with one group a row, from four byte vectors made by `deinterleave`."""
    builder = codegen.builder
    if columns[0].type.length == LANES:
        # Two wide shuffles cost less than six narrow ones. Each transposes 4x4: groups, then bytes.
        whole = llvm.join(builder, [each.value for each in columns])
        for element in (I32, I8):
            whole = llvm.view(builder, whole, element)
            picks = (at & -16 | at % 4 * 4 | at // 4 % 4 for at in range(whole.type.count))
            whole = llvm.shuffle(builder, whole, whole, picks)
        builder.store(llvm.view(builder, whole, I32), groups.value)
        return
    first = llvm.zipped(builder, columns[0].value, columns[1].value, 1, 16)
    second = llvm.zipped(builder, columns[2].value, columns[3].value, 1, 16)
    parts = [
        part for half in (0, 1) for part in llvm.zipped(builder, first[half], second[half], 2, 16)
    ]
    per_register = len(parts) * LANES // columns[0].type.length
    for index in range(len(parts) // per_register):
        joined = llvm.join(builder, parts[index * per_register : (index + 1) * per_register])
        builder.store(llvm.view(builder, joined, I32), builder.gep(groups.value, [I32(index)]))


@primitive(like_first)
def deinterleave(codegen: Codegen, groups: Argument) -> Value:
    """One group a row, as four columns of bytes, with the rows in `interleave`'s order."""
    rows = groups.type.length
    order = [at // 4 % 4 * (rows // 4) + at // 16 * 4 + at % 4 for at in range(rows)]
    data = codegen.builder.bitcast(groups.value, ir.VectorType(I8, 4 * rows))
    picks = (4 * row + column for column in range(4) for row in order)
    return llvm.view(codegen.builder, llvm.shuffle(codegen.builder, data, data, picks), I32)
