"""A pickle as inert data: every import becomes a `Name`, and every call an `Instance`.

`pickle.Unpickler` is not used even with `find_class` replaced, since a few bytes can make it
allocate gigabytes or overflow the C stack.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

from sparse8.errors import FormatError, LimitError, shown


@dataclass(frozen=True, slots=True)
class Name:
    path: str


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """What `kind(*args)` would have made. It also takes items, as a dict's subclass does."""

    kind: str
    args: tuple[Any, ...]
    state: Any = None
    items: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{shown(self.kind)}>"


PERSISTENT = "persistent"
"""The kind of a reference to data outside the pickle."""
LONGEST_NAME = 512

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def unpickle(data: bytes, most_steps: int) -> Any:
    machine = _Machine()
    try:
        for steps, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if steps > most_steps:
                raise LimitError(
                    f"the pickle has over {most_steps} instructions, the most for its size"
                )
            machine.run(opcode.name, argument)
        return machine.stack.pop()
    except LimitError:
        raise
    except (ValueError, LookupError, TypeError, OverflowError, DeprecationWarning) as cause:
        raise FormatError(f"the pickle is damaged: {shown(str(cause))}") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "MARK":
                self.outer.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_marked()
                if isinstance(self.stack[-1], list):
                    self.stack[-1] += items
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_marked()
                target = self.stack[-1]
                mapping = target.items if isinstance(target, Instance) else target
                for key, value in zip(items[::2], items[1::2], strict=True):
                    mapping[_key(key)] = value
            case "BUILD":
                state = self.stack.pop()
                if not isinstance(self.stack[-1], Instance):
                    raise TypeError("BUILD lacks an object")
                self.stack[-1].state = state
            case "POP":
                self.stack.pop()
            case "POP_MARK":
                self._pop_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._make(opcode, argument)
                self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _LITERALS:
                return argument
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "TUPLE" | "FROZENSET":
                return tuple(self._pop_marked())
            case "GLOBAL":
                return Name(argument[:LONGEST_NAME].replace(" ", "."))
            case "STACK_GLOBAL":
                return Name(".".join(map(_key, self._pop(2))))
            case "BINPERSID":
                return Instance(PERSISTENT, (self.stack.pop(),))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, args, *_ = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(args, tuple):
                    raise TypeError(f"{opcode} lacks arguments")
                return Instance(maker.path if isinstance(maker, Name) else "object", args)
        raise ValueError(f"PyTorch never writes the instruction {opcode}")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items


def _key(key: Any) -> str:
    """Keys become short text, since hashing anything else can be made to take for ever."""
    if isinstance(key, str):
        return key[: LONGEST_NAME + 1]
    return shown(key) if isinstance(key, int) else f"<{type(key).__name__}>"
