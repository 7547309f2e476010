"""FlatBuffers tables by slot number. The runtime checks no bounds, so this does."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from flatbuffers import number_types, table
from numpy.typing import DTypeLike

from sparse8.errors import FormatError
from sparse8.spec.values import Array

_TABLE_COST = 16


@dataclass
class _Budget:
    """Offsets may repeat, so without this a small file could be read for ever."""

    left: int

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise FormatError("the file is damaged: its tables refer to the same bytes many times")


class Table(table.Table):  # type: ignore[misc]
    def __init__(self, data: memoryview, pointer: int = 0, budget: _Budget | None = None) -> None:
        """The table that the offset at `pointer` leads to; by default the root."""
        self.Bytes = data
        self.Pos = self._follow(pointer)
        self._budget = budget or _Budget(4 * len(data) + 2**20)
        self._budget.spend(_TABLE_COST)

    def Get(self, flags: Any, off: int) -> Any:
        self._check(off, flags.bytewidth)
        return super().Get(flags, off)

    def has(self, slot: int) -> bool:
        return self._field(slot) is not None

    def number(self, slot: int, flags: Any) -> int:
        field = self._field(slot)
        return 0 if field is None else int(self.Get(flags, field))

    def vector(self, slot: int, dtype: DTypeLike) -> Array:
        start, count = self._span(slot, np.dtype(dtype).itemsize)
        return np.frombuffer(self.Bytes, dtype, count, start)

    def text(self, slot: int) -> str:
        return self.vector(slot, np.uint8).tobytes().decode(errors="replace")

    def child(self, slot: int) -> "Table | None":
        field = self._field(slot)
        return None if field is None else Table(self.Bytes, field, self._budget)

    def children(self, slot: int) -> list["Table"]:
        start, count = self._span(slot, 4)
        return [Table(self.Bytes, start + 4 * index, self._budget) for index in range(count)]

    def first_child(self, slot: int) -> "Table | None":
        start, count = self._span(slot, 1)
        return Table(self.Bytes, start, self._budget) if count else None

    def _field(self, slot: int) -> int | None:
        offset = self.Offset(4 + 2 * slot)
        return self.Pos + offset if offset else None

    def _follow(self, pointer: int) -> int:
        return pointer + int(self.Get(number_types.UOffsetTFlags, pointer))

    def _span(self, slot: int, itemsize: int) -> tuple[int, int]:
        if (field := self._field(slot)) is None:
            return 0, 0
        header = self._follow(field)
        count = self.Get(number_types.UOffsetTFlags, header)
        self._check(header + 4, count * itemsize)
        self._budget.spend(count * itemsize)
        return header + 4, count

    def _check(self, start: int, size: int) -> None:
        if not 0 <= start <= len(self.Bytes) - size:
            raise FormatError(
                f"the file is truncated, damaged or not QCIR: {size} bytes at offset {start} "
                f"lie outside its {len(self.Bytes)}"
            )
