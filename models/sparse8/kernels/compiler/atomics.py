"""Operations on a 64-bit word that threads share. Each orders the memory accesses around it."""

from typing import Any

from numba.core import types

from sparse8.kernels.compiler.llvm import I64, Value
from sparse8.kernels.compiler.primitive import Argument, Codegen, primitive


def _word(*_: Any) -> Any:
    return types.int64


@primitive(_word)
def peek(codegen: Codegen, word: Argument) -> Value:
    return codegen.builder.load_atomic(word.value, "acquire", 8, typ=I64)


@primitive(_word)
def fetch_add(codegen: Codegen, word: Argument, count: Argument) -> Value:
    """Returns what the word was."""
    return codegen.builder.atomic_rmw(
        "add", word.value, codegen.cast(count, types.int64), "acq_rel"
    )


@primitive(_word)
def exchange(codegen: Codegen, word: Argument, new: Argument) -> Value:
    """Returns what the word was."""
    return codegen.builder.atomic_rmw("xchg", word.value, codegen.cast(new, types.int64), "acq_rel")


@primitive(lambda *_: types.boolean)
def replace(codegen: Codegen, word: Argument, old: Argument, new: Argument) -> Value:
    """Whether the word was `old`. If so, it is now `new`."""
    values = (codegen.cast(each, types.int64) for each in (old, new))
    outcome = codegen.builder.cmpxchg(word.value, *values, "acq_rel", "acquire")
    return codegen.builder.extract_value(outcome, 1)


@primitive(_word)
def raise_to(codegen: Codegen, word: Argument, least: Argument) -> Value:
    """Make the word at least `least`. Returns what it was."""
    return codegen.builder.atomic_rmw(
        "max", word.value, codegen.cast(least, types.int64), "acq_rel"
    )
