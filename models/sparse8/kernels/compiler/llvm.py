"""Shorthand for building LLVM IR."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

Value: TypeAlias = Any
Builder: TypeAlias = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def filled(vector_type: Any, number: float) -> Value:
    return vector_type([number] * vector_type.count)


def view(builder: Builder, vector: Value, element: Any) -> Value:
    """The bits of an integer vector, cut into other elements."""
    count = vector.type.count * vector.type.element.width // element.width
    return builder.bitcast(vector, ir.VectorType(element, count))


def read(builder: Builder, address: Value, value_type: Any) -> Value:
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1, typ=value_type)


def write(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def shuffle(builder: Builder, first: Value, second: Value, picks: Iterable[int]) -> Value:
    mask = list(picks)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(mask))(mask))


def splat(builder: Builder, scalar: Value, count: int) -> Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * count)


def join(builder: Builder, vectors: Sequence[Value]) -> Value:
    """A power of two of vectors, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = join(builder, vectors[:half]), join(builder, vectors[half:])
    return shuffle(builder, first, second, range(2 * first.type.count))


def zipped(builder: Builder, first: Value, second: Value, unit: int, span: int) -> list[Value]:
    """Alternate `unit` elements of each: first the low halves of each `span`, then the high."""
    count = first.type.count
    return [
        shuffle(
            builder,
            first,
            second,
            (
                source + start + half + piece + element
                for start in range(0, count, span)
                for piece in range(0, span // 2, unit)
                for source in (0, count)
                for element in range(unit)
            ),
        )
        for half in (0, span // 2)
    ]
