"""A vector type for Numba, with the operations that every CPU has.

Lengths are constants. LLVM splits a vector that is longer than a register over several.
Arithmetic takes a scalar for either operand; integers wrap, and floats are never fused.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from sparse8.kernels.compiler import llvm
from sparse8.kernels.compiler.llvm import I32, Builder, Value
from sparse8.kernels.compiler.pointers import Pointer, stack
from sparse8.kernels.compiler.primitive import Argument, Codegen, like_first, nothing, primitive


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"Vector({dtype}, {length})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.length))


register_model(Vector)(_VectorModel)


def _loaded(pointer: Pointer, length: Any, *_: Any) -> Vector:
    return Vector(pointer.dtype, length.literal_value)


def _the_vector(*operands: Any) -> Vector:
    return next(operand for operand in operands if isinstance(operand, Vector))


def _spread(codegen: Codegen, operand: Argument) -> Value:
    if isinstance(operand.type, Vector):
        return operand.value
    return llvm.splat(
        codegen.builder, codegen.cast(operand, codegen.result.dtype), codegen.result.length
    )


@primitive(lambda scalar, length: Vector(types.unliteral(scalar), length.literal_value))
def broadcast(codegen: Codegen, scalar: Argument, length: Argument) -> Value:
    return _spread(codegen, scalar)


@primitive(lambda vector, _: Pointer(vector))
def registers(codegen: Codegen, vector: Argument, count: Argument) -> Value:
    """`count` copies of a vector, to index in constant loops. LLVM keeps them in registers."""
    memory = stack(codegen, count.type.literal_value)
    for index in range(count.type.literal_value):
        codegen.builder.store(vector.value, codegen.builder.gep(memory, [I32(index)]))
    return memory


@primitive(_loaded)
def load(codegen: Codegen, pointer: Argument, length: Argument) -> Value:
    return llvm.read(codegen.builder, pointer.value, codegen.llvm_type(codegen.result))


@primitive(nothing)
def store(codegen: Codegen, pointer: Argument, vector: Argument) -> None:
    llvm.write(codegen.builder, pointer.value, vector.value)


def _partial(codegen: Codegen, vector: Vector, count: Argument) -> tuple[Value, Value, Value]:
    """Whether `count` covers the vector; else a spare vector's address and the bytes to copy."""
    builder, number = codegen.builder, codegen.cast(count, types.int64)
    whole = builder.icmp_signed(">=", number, number.type(vector.length))
    with builder.goto_entry_block():
        spare = builder.alloca(codegen.llvm_type(vector))
    return whole, spare, builder.mul(number, number.type(vector.dtype.bitwidth // 8))


@primitive(_loaded)
def load_first(codegen: Codegen, pointer: Argument, length: Argument, count: Argument) -> Value:
    """Read at most `count` elements, and fill up with zeros."""
    builder, vector_type = codegen.builder, codegen.llvm_type(codegen.result)
    whole, spare, size = _partial(codegen, codegen.result, count)
    result = cgutils.alloca_once(builder, vector_type)
    with builder.if_else(whole, likely=True) as (directly, by_copy):
        with directly:
            builder.store(llvm.read(builder, pointer.value, vector_type), result)
        with by_copy:
            builder.store(vector_type(None), spare)
            cgutils.raw_memcpy(builder, spare, pointer.value, size, 1)
            builder.store(builder.load(spare), result)
    return builder.load(result)


@primitive(nothing)
def store_first(codegen: Codegen, pointer: Argument, vector: Argument, count: Argument) -> None:
    """Write at most `count` elements."""
    builder = codegen.builder
    whole, spare, size = _partial(codegen, vector.type, count)
    with builder.if_else(whole, likely=True) as (directly, by_copy):
        with directly:
            llvm.write(builder, pointer.value, vector.value)
        with by_copy:
            builder.store(vector.value, spare)
            cgutils.raw_memcpy(builder, pointer.value, spare, size, 1)


@primitive(lambda vector, dtype: Vector(dtype.instance_type, vector.length))
def convert(codegen: Codegen, vector: Argument, dtype: Argument) -> Value:
    """Integers to float32, int32 to its low byte, or uint8 to int32."""
    builder, source, target = codegen.builder, vector.type.dtype, codegen.result.dtype
    if target == types.float32:
        instruction = builder.sitofp
    else:
        instruction = builder.trunc if target.bitwidth < source.bitwidth else builder.zext
    return instruction(vector.value, codegen.llvm_type(codegen.result))


def _reinterpreted(vector: Vector, dtype: Any) -> Vector:
    target = dtype.instance_type
    return Vector(target, vector.length * vector.dtype.bitwidth // target.bitwidth)


@primitive(_reinterpreted)
def reinterpret(codegen: Codegen, vector: Argument, dtype: Argument) -> Value:
    return codegen.builder.bitcast(vector.value, codegen.llvm_type(codegen.result))


def _arithmetic(symbol: Any, for_integers: str, for_floats: str) -> None:
    def emit(codegen: Codegen, left: Argument, right: Argument) -> Value:
        name = for_floats if codegen.result.dtype == types.float32 else for_integers
        return getattr(codegen.builder, name)(_spread(codegen, left), _spread(codegen, right))

    overloads = (Vector, Vector), (Vector, types.Number), (types.Number, Vector)
    primitive(_the_vector, symbol, *overloads)(emit)


_arithmetic(operator.add, "add", "fadd")
_arithmetic(operator.sub, "sub", "fsub")
_arithmetic(operator.mul, "mul", "fmul")
_arithmetic(operator.truediv, "", "fdiv")
_arithmetic(operator.xor, "xor", "")
_arithmetic(operator.and_, "and_", "")


@primitive(like_first)
def square_root(codegen: Codegen, vector: Argument) -> Value:
    name = f"llvm.sqrt.v{vector.type.length}f32"
    return llvm.call(codegen.builder, name, vector.value.type, vector.value)


def _choose(builder: Builder, dtype: Any, comparison: str, first: Value, second: Value) -> Value:
    if dtype == types.float32:
        compare = builder.fcmp_ordered
    else:
        compare = builder.icmp_signed if dtype.signed else builder.icmp_unsigned
    return builder.select(compare(comparison, first, second), first, second)


@primitive(like_first)
def minimum(codegen: Codegen, left: Argument, right: Argument) -> Value:
    """`right` where they tie or either is NaN."""
    return _choose(codegen.builder, left.type.dtype, "<", left.value, _spread(codegen, right))


@primitive(like_first)
def maximum(codegen: Codegen, left: Argument, right: Argument) -> Value:
    """`right` where they tie or either is NaN."""
    return _choose(codegen.builder, left.type.dtype, ">", left.value, _spread(codegen, right))


def _extreme(builder: Builder, vector: Argument, comparison: str) -> Value:
    rest = vector.value
    while (half := rest.type.count // 2) > 0:
        low, high = (llvm.shuffle(builder, rest, rest, range(at, at + half)) for at in (0, half))
        rest = _choose(builder, vector.type.dtype, comparison, low, high)
    return builder.extract_element(rest, I32(0))


@primitive(lambda vector: vector.dtype)
def least(codegen: Codegen, vector: Argument) -> Value:
    """Of elements that hold no NaN."""
    return _extreme(codegen.builder, vector, "<")


@primitive(lambda vector: vector.dtype)
def greatest(codegen: Codegen, vector: Argument) -> Value:
    """Of elements that hold no NaN."""
    return _extreme(codegen.builder, vector, ">")


@primitive(lambda _: types.boolean)
def any_nan(codegen: Codegen, vector: Argument) -> Value:
    builder = codegen.builder
    mask = builder.fcmp_unordered("uno", vector.value, vector.value)
    bits = builder.bitcast(mask, ir.IntType(vector.type.length))
    return builder.icmp_unsigned("!=", bits, bits.type(0))
