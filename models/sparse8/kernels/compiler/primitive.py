"""Teaches Numba a function, or an operator, whose body is LLVM IR."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba.core import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from sparse8.kernels.compiler.llvm import Builder, Value

Primitive = Callable[..., Any]


class Argument(NamedTuple):
    type: Any
    value: Value


class Codegen(NamedTuple):
    """Where a primitive is being expanded."""

    context: Any
    builder: Builder
    result: Any

    def cast(self, argument: Argument, to: Any) -> Value:
        return self.context.cast(self.builder, argument.value, argument.type, to)

    def llvm_type(self, numba_type: Any) -> Any:
        return self.context.get_value_type(numba_type)


def primitive(
    result: Callable[..., Any], operator: Any = None, *overloads: tuple[Any, ...]
) -> Callable[[Primitive], Primitive]:
    """Kernels call the decorated `emit(codegen, *arguments)` as `emit(*arguments)`.

    `result` maps the arguments' types to the result's, or to None where they don't fit.
    With `operator`, it is that operator for each tuple of type classes in `overloads`.
    """

    def register(emit: Primitive) -> Primitive:
        name = operator or emit

        def generic(_: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
            fits = (all(map(isinstance, arguments, classes)) for classes in overloads)
            if overloads and not any(fits):
                return None
            result_type = result(*arguments)
            return result_type and result_type(*arguments)

        def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            codegen = Codegen(context, builder, signature.return_type)
            value = emit(codegen, *map(Argument, signature.args, values))
            return context.get_dummy_value() if value is None else value

        members = {"key": name, "generic": generic, "prefer_literal": True}
        infer_global(name, types.Function(type(emit.__name__, (AbstractTemplate,), members)))
        for classes in overloads or [(types.VarArg(types.Any),)]:
            lower_builtin(name, *classes)(lower)
        return emit

    return register


def nothing(*_: Any) -> Any:
    return types.none


def like_first(first: Any, *_: Any) -> Any:
    return first
