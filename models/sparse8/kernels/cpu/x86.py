"""The instructions that the x86 paths share."""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from sparse8.kernels.compiler import llvm
from sparse8.kernels.compiler.llvm import I8, I16, Builder, Value

X86_64_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
X86_64_V4 = (*X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
#: `vpmaddubsw` and `vpmaddwd`, by the bytes in a register.
_MULTIPLY_ADD = {
    32: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    64: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
_SHUFFLE = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}


def dot_vnni(builder: Builder, sums: Value, x: Value, weights: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    x, weights = llvm.view(builder, x, I8), llvm.view(builder, weights, I8)
    return llvm.call(builder, name, sums.type, sums, x, weights)


def dot_with_sign_trick(builder: Builder, sums: Value, x: Value, weights: Value) -> Value:
    """`vpmaddubsw` saturates on uint8 x int8, but never on |weight| x int8: the *sign trick*.

    So x becomes x - 128, and takes the weight's sign. Negating -128 would overflow, hence ~x, which
    is -x - 1. One XOR does both, and the output stage adds back what they lose.
    """
    x, weights = llvm.view(builder, x, I8), llvm.view(builder, weights, I8)
    negative = builder.icmp_signed("<", weights, weights.type(None))
    flips = builder.select(negative, *(llvm.filled(x.type, bits) for bits in (0x7F, -0x80)))
    size = weights.type.count
    magnitudes = llvm.call(builder, f"llvm.abs.v{size}i8", weights.type, weights, ir.IntType(1)(0))
    signed = builder.xor(x, in_register(builder, flips))
    return dot_without_saturating(builder, sums, [(magnitudes, signed)])


def dot_without_saturating(
    builder: Builder, sums: Value, factors: Sequence[tuple[Value, Value]]
) -> Value:
    """Add the products of unsigned and signed bytes in 16 bits, and then widen them."""
    size = 4 * sums.type.count
    words = ir.VectorType(I16, size // 2)
    add_bytes, add_words = _MULTIPLY_ADD[size]
    products = (
        llvm.call(builder, add_bytes, words, *(llvm.view(builder, each, I8) for each in step))
        for step in factors
    )
    acc16 = reduce(builder.add, products)
    return builder.add(sums, llvm.call(builder, add_words, sums.type, acc16, llvm.filled(words, 1)))


def pick_bytes(builder: Builder, window: Value, indices: Value) -> Value:
    size = indices.type.count
    repeated = llvm.shuffle(builder, window, window, (at % 16 for at in range(size)))
    return llvm.call(builder, _SHUFFLE[size], indices.type, repeated, indices)


def pick_of_32(builder: Builder, address: Value, indices: Value) -> Value:
    low, high = (
        llvm.read(builder, builder.gep(address, [llvm.I64(at)]), indices.type) for at in (0, 16)
    )
    return llvm.call(builder, "llvm.x86.avx512.vpermi2var.d.512", indices.type, low, indices, high)


def in_register(builder: Builder, vector: Value) -> Value:
    """An empty statement that keeps LLVM from folding a load into its user."""
    kept = builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], False)
    kept.attributes.add("readnone")  # so that repeats are merged
    return kept


def pick_of_8(builder: Builder, address: Value, indices: Value) -> Value:
    # On Zen, `vpermd` from memory takes twice as long as a load and then `vpermd`.
    window = in_register(builder, llvm.read(builder, address, indices.type))
    return llvm.call(builder, "llvm.x86.avx2.permd", indices.type, window, indices)
