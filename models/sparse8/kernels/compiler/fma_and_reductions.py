"""Float arithmetic whose last bits depend on the CPU path, so that no layer may use it."""

from sparse8.kernels.compiler import llvm
from sparse8.kernels.compiler.llvm import I32, Value
from sparse8.kernels.compiler.primitive import Argument, Codegen, like_first, primitive
from sparse8.kernels.compiler.vector import Vector


@primitive(like_first)
def multiply_add(codegen: Codegen, left: Argument, right: Argument, addend: Argument) -> Value:
    """`left * right + addend`, in one instruction where the CPU has it. `left` is a vector."""
    builder, vector = codegen.builder, codegen.result
    operands = (
        each.value
        if isinstance(each.type, Vector)
        else llvm.splat(builder, codegen.cast(each, vector.dtype), vector.length)
        for each in (left, right, addend)
    )
    return llvm.call(builder, f"llvm.fmuladd.v{vector.length}f32", left.value.type, *operands)


@primitive(lambda vector: vector.dtype)
def total(codegen: Codegen, vector: Argument) -> Value:
    """The sum of a vector's floats, taken by halves."""
    builder, rest = codegen.builder, vector.value
    while (half := rest.type.count // 2) > 0:
        low, high = (llvm.shuffle(builder, rest, rest, range(at, at + half)) for at in (0, half))
        rest = builder.fadd(low, high)
    return builder.extract_element(rest, I32(0))
