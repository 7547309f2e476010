"""What an instruction set must supply to become a CPU path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sparse8.kernels.compiler.llvm import Builder, Value


@dataclass(frozen=True)
class CpuPath:
    name: str
    #: As `platform.machine()` names it on Linux; None for any.
    machine: str | None
    #: The oldest LLVM CPU model that runs this path, and the features that the path needs.
    baseline: str
    features: tuple[str, ...]
    #: 32-bit lanes in a register.
    lanes: int
    #: Channels in flight at once. With four registers each, their sums must not spill.
    streams: int
    #: `dot(builder, sums, x, weights)` adds to each lane the products of its four bytes.
    dot: Callable[[Builder, Value, Value, Value], Value]
    #: `pick(builder, address, indices)` gives lane i the group `address[indices[i]]`.
    pick: Callable[[Builder, Value, Value], Value]
    #: `pick_bytes(builder, window, indices)` gives byte i the byte `window[indices[i]]`, of 16.
    pick_bytes: Callable[[Builder, Value, Value], Value]
    #: `pick` reaches this many groups, and its window starts at a multiple of `window_step`.
    window: int
    window_step: int = 1
    #: Whether `dot` is cheaper than the loads that feed it. Then steps share windows, streams
    #: share loads of weights, and the grouped layout has twice the streams on half the rows.
    bound_by_loads: bool = False
    #: Whether `dot` takes x - 128 as int8, rather than x as uint8.
    signed_input: bool = True
    #: Where the instructions saturate, `dot` needs the sign trick. This cheaper one takes steps'
    #: x and weights, and is exact on small weights: see `layouts/packing/int16_accumulation.py`.
    small_dot: Callable[[Builder, Value, Sequence[tuple[Value, Value]]], Value] | None = None
    #: A layer keeps two layouts only within this share of its dense size.
    most_memory: float = 0.8
    #: The part of the first-level cache that a chunk of a panel may fill.
    panel_bytes: int = 32 * 1024
    #: Rough cycles for a `dot`, for readying a register of weights, and for a `pick`.
    #: They only choose between layouts, which all give the same result.
    dot_cycles: float = 0.5
    weight_cycles: float = 0.5
    pick_cycles: float = 0.7
    byte_pick_cycles: float = 0.5
    #: What a `dot` saves when another has loaded its x.
    shared_load_cycles: float = 0.1
    #: How fast weights arrive from the outer caches, on the best CPU that has the path.
    bytes_a_cycle: float = 14

    @property
    def saturates(self) -> bool:
        return self.small_dot is not None

    @property
    def small_dot_cycles(self) -> float:
        return self.dot_cycles * (0.85 if self.saturates else 1)
