"""A layer's packed weights, with the kernels that were chosen for each number of rows."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from sparse8.kernels import driver, planner
from sparse8.kernels.compiler.pointers import aligned_copy
from sparse8.kernels.constants import CHANNEL_UNIT, LANES, MAX_TILE, STRIP
from sparse8.kernels.cpu import ISA
from sparse8.kernels.layouts import LAYOUTS
from sparse8.kernels.layouts.packing import weight_groups
from sparse8.kernels.stages import row_output
from sparse8.kernels.structs import LayerRecord, TileKernel
from sparse8.kernels.threads import SECONDS_WHEN_AWAKE, THREAD_POOL
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

_CYCLES_A_SECOND = 3e9
#: With more, threads end closer together, but more of them prepare the same panel.
_CLAIMS_A_THREAD = 16
_UNUSED = np.empty(0, np.int64)
#: Cycles for each register of a row's input and output, and for each row, at their dearest.
_QUANTIZING_CYCLES, _GELU_CYCLES, _ROW_CYCLES = 3, 9, 150
#: What makes each kind of input byte the kind that the CPU path multiplies.
FLIP_UINT8, FLIP_INT8 = (0x80, 0) if ISA.signed_input else (0, 0x80)


def _each_channel(given: Array | None, absent: float, channels: int) -> Array:
    """Padded by repeating the channels, so that the padding is as harmless as they are."""
    values = np.asarray(absent if given is None else given, np.float32)
    return aligned_copy(np.resize(values, channels))


class PackedLayer:
    """Owns every array that its records point to. `layouts` overrides the planner's choice."""

    def __init__(
        self, state: LayerState, layouts: Sequence[str] = (), usage: planner.Usage = planner.ALONE
    ) -> None:
        self.in_features, self.out_features = state.in_features, state.out_features
        groups = weight_groups.from_state(state)
        chosen = {name: LAYOUTS[name].pack(groups) for name in layouts}
        if usage.on_sequences:
            chosen = chosen or planner.pack_for_sequences(groups)
        chosen = chosen or planner.pack_best(
            groups, math.prod(state.block), state.sparsity, usage.spare_bytes
        )
        self.layout_names, self._layouts = list(chosen), list(chosen.values())

        self.scales = _each_channel(state.weight_scales, 1, groups.channels)
        self.biases = _each_channel(state.bias, 0, groups.channels)
        sums, negatives = weight_groups.channel_sums(groups)
        # What the CPU path's plain `dot` leaves out. A layout that does otherwise has its own.
        lacking = 128 * sums - negatives if ISA.saturates else 128 * sums * ISA.signed_input
        self._corrections = aligned_copy(lacking)
        has_output_bounds = state.output_min is not None or state.output_max is not None
        has_linear_bounds = state.linear_min is not None or state.linear_max is not None
        bounded_channels = groups.channels if has_linear_bounds else 0
        self._arrays = {
            "linear_min": _each_channel(state.linear_min, -np.inf, bounded_channels),
            "linear_max": _each_channel(state.linear_max, np.inf, bounded_channels),
            "scales": self.scales,
            "biases": self.biases,
            "weight_sums": aligned_copy(sums),
            **self._choose_kernels(),
        }
        self.record = LayerRecord.new(
            in_features=self.in_features,
            out_features=self.out_features,
            work=driver.work.address,
            finish_rows=row_output.finish.address,
            is_bounded=has_linear_bounds or has_output_bounds,
            has_linear_bounds=has_linear_bounds,
            output_min=-np.inf if state.output_min is None else state.output_min,
            output_max=np.inf if state.output_max is None else state.output_max,
            least_scale=self.scales.min(),
            greatest_scale=self.scales.max(),
            greatest_bias=np.abs(self.biases).max(),
            **self._arrays,
        )
        self._drive = driver.drive.call
        beside_layouts = sum(each.nbytes for each in (self._corrections, *self._arrays.values()))
        self.nbytes: int = beside_layouts + sum(layout.nbytes for layout in self._layouts)

    def _choose_kernels(self) -> dict[str, Array]:
        kernel_options = [
            (layout, option) for layout in self._layouts for option in layout.kernel_options()
        ]
        chosen, cycles = planner.schedule(
            [option for _, option in kernel_options], self.out_features
        )
        kernels = np.zeros(len(kernel_options), TileKernel.dtype)
        for index in set(chosen[1:]):
            layout, option = kernel_options[index]
            kernels[index] = TileKernel.new(
                rows=option.rows,
                prepare=option.prepare.address,
                multiply=option.multiply.address,
                finish=option.finish.address,
                layout=layout.record,
                corrections=self._corrections if option.corrections is None else option.corrections,
            )[0]

        sizes = [
            driver.scratch_bytes(self.in_features, option.rows, max(option.rows, option.panel_rows))
            for _, option in kernel_options
        ]
        self._scratch_bytes = [0, *accumulate((sizes[index] for index in chosen[1:]), max)]
        self.scratch_bytes = self._scratch_bytes[-1]
        self._tile = int(kernels["rows"][chosen[-1]])
        channels = max(self.out_features, CHANNEL_UNIT)
        per_row = (self.in_features / 2 + 4 * channels) / LANES
        self._seconds = [
            (multiply + rows * per_row) / _CYCLES_A_SECOND for rows, multiply in enumerate(cycles)
        ]
        floats = (_QUANTIZING_CYCLES * self.in_features + _GELU_CYCLES * channels) / LANES
        self._float_seconds = (floats + _ROW_CYCLES) / _CYCLES_A_SECOND
        self.too_few_to_split = max(
            rows for rows, seconds in enumerate(self._seconds) if seconds < 2 * SECONDS_WHEN_AWAKE
        )
        return {"kernels": kernels, "schedule": np.array(chosen, np.uint8)}

    def cost(self, rows: int) -> float:
        """Roughly how many seconds one thread needs for `rows` rows, with floats and GELU."""
        return self._multiply_seconds(rows) + rows * self._float_seconds

    def _multiply_seconds(self, rows: int) -> float:
        return rows // MAX_TILE * self._seconds[MAX_TILE] + self._seconds[rows % MAX_TILE]

    def multiply(
        self, x: Array, flip: int, quantization: Array, datatype: int, out: Array, rows: int
    ) -> int:
        """Fill `out` from one or more contiguous rows of bytes. Returns a status from `records`."""
        threads, portion = 1, 0
        if rows > self.too_few_to_split and THREAD_POOL.count > 1:
            strips = -(-rows // self._tile) * -(-self.out_features // STRIP)
            threads = THREAD_POOL.threads_for(self._multiply_seconds(rows), strips)
            portion = max(1, strips // (threads * _CLAIMS_A_THREAD)) if threads > 1 else 0
        area = self._scratch_bytes[rows if rows <= MAX_TILE else -1]
        scratch = _UNUSED if area <= driver.STACK_BYTES else np.empty(threads * area, np.uint8)
        status: int = self._drive(
            self.record, x, rows, flip, quantization, len(quantization) > 1, datatype, out,
            scratch, area, THREAD_POOL.mailbox, threads, portion,
        )  # fmt: skip
        return status

    def entries(self, unit: int) -> Iterator[tuple[Array, Array, Array]]:
        """The channel, input feature and value of each non-zero weight, less its zero point.

        They come in stretches of a multiple of `unit` channels. Repeats add up.
        """
        step, padded = int(np.lcm(unit, STRIP)), len(self.scales)
        for first in range(0, padded, step):
            slots = np.broadcast_arrays(*self._layouts[0].unpack(first, min(first + step, padded)))
            used = slots[2] != 0
            yield slots[0][used], slots[1][used], slots[2][used]
