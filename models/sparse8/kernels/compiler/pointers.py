"""Typed pointers and records of them.

Kernels take pointers, not arrays: they cost less to pass, need no reference counts and have no
negative-index test. From Python, any contiguous array passes as a pointer to its first byte.
"""

import operator
from typing import Annotated, Any, TypeAlias, get_type_hints

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import NativeValue, models, register_model, unbox
from numba.np.numpy_support import as_dtype

from sparse8.kernels.compiler.llvm import I64, Value
from sparse8.kernels.compiler.primitive import (
    Argument,
    Codegen,
    Primitive,
    like_first,
    primitive,
)
from sparse8.spec.values import Array

CACHE_LINE = 64


class Pointer(types.CPointer):  # type: ignore[misc]
    """Indexing reads or writes an element; `+` moves by elements."""


class _Record(types.Record):  # type: ignore[misc]
    """Unlike Numba's own, it may have fields that NumPy has no type for."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype((np.void, self.size))


register_model(Pointer)(models.PointerModel)
register_model(_Record)(models.RecordModel)

Bytes: TypeAlias = Annotated[Any, Pointer(types.uint8)]
SignedBytes: TypeAlias = Annotated[Any, Pointer(types.int8)]
Shorts: TypeAlias = Annotated[Any, Pointer(types.uint16)]
Ints: TypeAlias = Annotated[Any, Pointer(types.int32)]
Longs: TypeAlias = Annotated[Any, Pointer(types.int64)]
Floats: TypeAlias = Annotated[Any, Pointer(types.float32)]
Int32: TypeAlias = Annotated[Any, types.int32]
Float32: TypeAlias = Annotated[Any, types.float32]


def numba_type(annotation: Any) -> Any:
    plain = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.none}
    if isinstance(annotation, type):
        return plain.get(annotation) or Pointer(annotation.record)  # type: ignore[attr-defined]
    return annotation.__metadata__[0]


class Struct:
    """A subclass's annotations lay out a record; in a signature it means a pointer to some."""

    dtype: np.dtype[Any]
    record: Any

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        fields = {name: numba_type(hints[name]) for name in cls.__annotations__}
        stored = [
            (name, np.uintp if isinstance(kind, Pointer) else as_dtype(kind))
            for name, kind in fields.items()
        ]
        cls.dtype = np.dtype(stored, align=True)
        layout: Any = cls.dtype.fields
        members = [
            (name, {"type": kind, "offset": layout[name][1]}) for name, kind in fields.items()
        ]
        cls.record = _Record(members, cls.dtype.itemsize, aligned=True)

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError("only compiled code follows pointers")

    def __add__(self, count: int) -> Any:
        raise NotImplementedError("only compiled code follows pointers")

    @classmethod
    def new(cls, **fields: Any) -> Array:
        """One record. Arrays are stored by address: the caller must keep them alive."""
        if wrong := fields.keys() ^ cls.__annotations__.keys():
            raise TypeError(f"{cls.__name__} lacks or must be given {', '.join(sorted(wrong))}")
        given = (fields[name] for name in cls.__annotations__)
        values = (each.ctypes.data if isinstance(each, np.ndarray) else each for each in given)
        return np.array([tuple(values)], cls.dtype)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line, and past whose end one more line may be read."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return np.ndarray(shape, dtype, memory, start)


def aligned_copy(array: Array) -> Array:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def _unbox_pointer(pointer: Pointer, array: Value, c: Any) -> Any:
    # `data` follows the object header in NumPy's public `PyArrayObject`.
    field = cgutils.pointer_add(c.builder, array, object.__basicsize__)
    pointer_type = c.context.get_value_type(pointer)
    return NativeValue(c.builder.load(c.builder.bitcast(field, pointer_type.as_pointer())))


unbox(Pointer)(_unbox_pointer)


@primitive(like_first, operator.add, (Pointer, types.Integer))
def _advance(codegen: Codegen, pointer: Argument, count: Argument) -> Value:
    return codegen.builder.gep(pointer.value, [codegen.cast(count, types.int64)], inbounds=True)


@primitive(lambda pointer, _: pointer.dtype, operator.getitem, (Pointer, types.Integer))
def _element(codegen: Codegen, pointer: Argument, index: Argument) -> Value:
    return codegen.context.unpack_value(
        codegen.builder, codegen.result, _advance(codegen, pointer, index)
    )


@primitive(lambda _, dtype: Pointer(dtype.instance_type))
def retyped(codegen: Codegen, pointer: Argument, dtype: Argument) -> Value:
    """The same address, as a pointer to `dtype`."""
    return codegen.builder.bitcast(pointer.value, codegen.llvm_type(codegen.result))


@primitive(like_first)
def line_up(codegen: Codegen, pointer: Argument) -> Value:
    """The first cache line that starts at or after a byte pointer."""
    builder = codegen.builder
    gap = builder.and_(builder.neg(builder.ptrtoint(pointer.value, I64)), I64(CACHE_LINE - 1))
    return builder.gep(pointer.value, [gap])


@primitive(like_first)
def settled(codegen: Codegen, pointer: Argument) -> Value:
    """The same address, computed once. On Intel, each load that adds an index costs a slot more."""
    signature = ir.FunctionType(pointer.value.type, [pointer.value.type])
    return codegen.builder.asm(signature, "", "=r,0", [pointer.value], False)


@primitive(lambda *_: types.int64)
def claim(codegen: Codegen, counter: Argument, count: Argument) -> Value:
    """Add to a counter that threads share, and return what it was."""
    return codegen.builder.atomic_rmw(
        "add", counter.value, codegen.cast(count, types.int64), "monotonic"
    )


@primitive(lambda _: types.int64)
def address_of(codegen: Codegen, pointer: Argument) -> Value:
    return codegen.builder.ptrtoint(pointer.value, I64)


@primitive(lambda _: Pointer(types.uint8))
def at_address(codegen: Codegen, address: Argument) -> Value:
    return codegen.builder.inttoptr(address.value, codegen.llvm_type(codegen.result))


@primitive(lambda dtype, _: Pointer(dtype.instance_type))
def local(codegen: Codegen, dtype: Argument, count: Argument) -> Value:
    """A constant number of elements on the stack, not yet set."""
    return stack(codegen, count.type.literal_value)


def local_record(struct: type[Struct]) -> Primitive:
    """A primitive that gives one such record on the stack, not yet set."""

    @primitive(lambda: Pointer(struct.record))
    def new_record(codegen: Codegen) -> Value:
        return stack(codegen, 1)

    return new_record


def record_at(struct: type[Struct]) -> Primitive:
    """A primitive that takes any pointer for a pointer to such records."""

    @primitive(lambda _: Pointer(struct.record))
    def as_record(codegen: Codegen, pointer: Argument) -> Value:
        return codegen.builder.bitcast(pointer.value, codegen.llvm_type(codegen.result))

    return as_record


def stack(codegen: Codegen, count: int) -> Value:
    pointer_type, element = codegen.llvm_type(codegen.result), codegen.result.dtype
    with codegen.builder.goto_entry_block():
        memory = codegen.builder.alloca(ir.ArrayType(codegen.context.get_data_type(element), count))
    memory.align = CACHE_LINE
    return codegen.builder.bitcast(memory, pointer_type)


@primitive(lambda *_: types.int64)
def invoke(codegen: Codegen, address: Argument, *arguments: Argument) -> Value:
    """Call the stage at `address`. The arguments must have its signature's types."""
    values = [argument.value for argument in arguments]
    signature = ir.FunctionType(I64, [value.type for value in values])
    return codegen.builder.call(
        codegen.builder.inttoptr(address.value, signature.as_pointer()), values
    )
