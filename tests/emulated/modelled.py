"""A pytest plugin that runs the x86 path named by SPARSE8_MODELLED_ISA on any CPU.

The path's layouts, lane counts and kernels are the real ones. Only its x86 intrinsics are replaced,
by plain LLVM code that does what Intel's manual says.
"""

import dataclasses
import os

from llvmlite import ir

from sparse8.kernels import cpu
from sparse8.kernels.compiler import llvm
from sparse8.kernels.cpu import x86


def vpdpbusd(builder, sums, unsigned, signed):
    wide = ir.VectorType(llvm.I32, unsigned.type.count)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    for place in range(4):
        sums = builder.add(
            sums, llvm.shuffle(builder, products, products, range(place, wide.count, 4))
        )
    return sums


def neighbours(builder, left, right):
    """The int32 products of each even element, and those of each odd one, added."""
    products = builder.mul(left, right)
    count = products.type.count
    return builder.add(
        *(llvm.shuffle(builder, products, products, range(at, count, 2)) for at in (0, 1))
    )


def pmaddubsw(builder, unsigned, signed):
    wide = ir.VectorType(llvm.I32, unsigned.type.count)
    sums = neighbours(builder, builder.zext(unsigned, wide), builder.sext(signed, wide))
    for comparison, limit in (("<", 2**15 - 1), (">", -(2**15))):
        limits = llvm.filled(sums.type, limit)
        sums = builder.select(builder.icmp_signed(comparison, sums, limits), sums, limits)
    return builder.trunc(sums, ir.VectorType(llvm.I16, sums.type.count))


def pmaddwd(builder, left, right):
    wide = ir.VectorType(llvm.I32, left.type.count)
    return neighbours(builder, builder.sext(left, wide), builder.sext(right, wide))


def permute(builder, table, indices):
    result = indices
    for lane in map(llvm.I32, range(indices.type.count)):
        index = builder.and_(builder.extract_element(indices, lane), llvm.I32(table.type.count - 1))
        result = builder.insert_element(result, builder.extract_element(table, index), lane)
    return result


def pshufb(builder, table, indices):
    """Within each 16 bytes. The kernels never set an index's top bit."""
    result = indices
    for at in range(indices.type.count):
        index = builder.and_(builder.extract_element(indices, llvm.I32(at)), llvm.I8(15))
        byte = builder.extract_element(table, builder.add(index, llvm.I8(at & -16)))
        result = builder.insert_element(result, byte, llvm.I32(at))
    return result


MODELS = {
    "llvm.x86.avx512.pmaddubs.w.512": pmaddubsw,
    "llvm.x86.avx512.pmaddw.d.512": pmaddwd,
    "llvm.x86.avx2.pshuf.b": pshufb,
    "llvm.x86.avx512.pshuf.b.512": pshufb,
    "llvm.x86.avx512.vpdpbusd.256": vpdpbusd,
    "llvm.x86.avx512.vpdpbusd.512": vpdpbusd,
    "llvm.x86.avx2.permd": permute,
    "llvm.x86.avx512.vpermi2var.d.512": lambda builder, low, indices, high: permute(
        builder, llvm.join(builder, [low, high]), indices
    ),
}


def call(builder, name, result, *arguments, real=llvm.call):
    if name.startswith("llvm.x86."):
        return MODELS[name](builder, *arguments)
    return real(builder, name, result, *arguments)


_name = os.environ["SPARSE8_MODELLED_ISA"]
cpu.ISA = dataclasses.replace(cpu.PATHS[_name], name=f"modelled-{_name}")
llvm.call = call
x86.in_register = lambda _, vector: vector
