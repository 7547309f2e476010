"""A layer's weights as the kernels read them."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from sparse8.kernels import driver, planner
from sparse8.kernels.cpu import ISA
from sparse8.kernels.layouts import LAYOUTS
from sparse8.kernels.layouts import groups as grouping
from sparse8.kernels.records import LANES, MAX_TILE, STRIP, LayerRecord, Pass
from sparse8.kernels.stages import row_output
from sparse8.kernels.threads import SECONDS_PER_THREAD, TEAM
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

_CYCLES_A_SECOND = 3e9
#: With more, threads end closer together, but more of them prepare the same panel.
_CLAIMS_A_THREAD = 16
_UNUSED = np.empty(0, np.int64)
#: What makes each kind of input byte the kind that the CPU path multiplies.
FLIP_UINT8, FLIP_INT8 = (0x80, 0) if ISA.signed_input else (0, 0x80)


def _each_channel(given: Array | None, absent: float, channels: int) -> Array:
    """Padded by repeating the channels, so that the padding is as harmless as they are."""
    return np.resize(np.asarray(absent if given is None else given, np.float32), channels)


class PackedLayer:
    """Owns every array that its records point to. `layouts` overrides the planner's choice."""

    def __init__(self, state: LayerState, layouts: Sequence[str] = ()) -> None:
        self.in_features, self.out_features = state.in_features, state.out_features
        groups = grouping.from_state(state)
        self.layout_names = layouts or planner.choose_layouts(groups)
        self._layouts = [LAYOUTS[name].pack(groups) for name in self.layout_names]

        self.scales = _each_channel(state.weight_scales, 1, groups.channels)
        self.biases = _each_channel(state.bias, 0, groups.channels)
        sums, negatives = grouping.channel_sums(groups)
        corrections = sums * (128 * ISA.signed_input) - negatives * ISA.complements_input
        has_linear_bounds = state.linear_min is not None or state.linear_max is not None
        bounded_channels = groups.channels if has_linear_bounds else 0
        self._arrays = {
            "linear_min": _each_channel(state.linear_min, -np.inf, bounded_channels),
            "linear_max": _each_channel(state.linear_max, np.inf, bounded_channels),
            "scales": self.scales,
            "biases": self.biases,
            "weight_sums": sums.copy(),
            "corrections": corrections,
            **self._plan_passes(),
        }
        self._record = LayerRecord.new(
            in_features=self.in_features,
            out_features=self.out_features,
            finish_rows=row_output.finish.address,
            has_linear_bounds=has_linear_bounds,
            output_min=-np.inf if state.output_min is None else state.output_min,
            output_max=np.inf if state.output_max is None else state.output_max,
            least_scale=self.scales.min(),
            greatest_scale=self.scales.max(),
            **self._arrays,
        )
        self._drive = driver.drive.call
        self.nbytes: int = sum(each.nbytes for each in (*self._arrays.values(), *self._layouts))

    def _plan_passes(self) -> dict[str, Array]:
        offers = [(layout, offer) for layout in self._layouts for offer in layout.offers()]
        chosen, cycles = planner.schedule([offer for _, offer in offers], self.out_features)
        passes = np.zeros(len(offers), Pass.dtype)
        for index in set(chosen[1:]):
            layout, offer = offers[index]
            passes[index] = Pass.new(
                rows=offer.rows,
                prepare=offer.prepare.address,
                multiply=offer.multiply.address,
                finish=offer.finish.address,
                layout=layout.record,
            )[0]

        widest = np.maximum.accumulate(passes["rows"][chosen[1:]]).tolist()
        self._scratch_bytes = [
            driver.scratch_bytes(self.in_features, tile) for tile in (0, *widest)
        ]
        self._tile = int(passes["rows"][chosen[-1]])
        per_row = (3 * self.in_features / 4 + 5 * self.out_features) / LANES
        self._seconds = [
            (multiply + rows * per_row) / _CYCLES_A_SECOND for rows, multiply in enumerate(cycles)
        ]
        self._too_small_to_split = max(
            rows for rows, seconds in enumerate(self._seconds) if seconds < 2 * SECONDS_PER_THREAD
        )
        return {"passes": passes, "schedule": np.array(chosen, np.uint8)}

    def cost(self, rows: int) -> float:
        """Roughly how many seconds one thread needs for `rows` rows."""
        return rows // MAX_TILE * self._seconds[MAX_TILE] + self._seconds[rows % MAX_TILE]

    def multiply(
        self,
        x: Array,
        flip: int,
        quantization: Array,
        datatype: int,
        out: Array,
        rows: int,
        claimed: Array = _UNUSED,
        portion: int = 0,
    ) -> int:
        """Fill `out` from one or more contiguous rows of bytes. Returns a status from `records`.

        The last two arguments are for the threads that share a call.
        """
        if rows > self._too_small_to_split and not portion:
            strips = -(-rows // self._tile) * -(-self.out_features // STRIP)
            if (threads := min(strips, TEAM.worth(self.cost(rows)))) > 1:
                shared = np.zeros(1, np.int64), max(1, strips // (threads * _CLAIMS_A_THREAD))
                share = partial(self.multiply, x, flip, quantization, datatype, out, rows, *shared)
                return max(TEAM.share(share, threads))
        size = self._scratch_bytes[rows if rows <= MAX_TILE else -1]
        on_stack = size <= driver.STACK_BYTES
        status: int = self._drive(
            self._record, x, flip, quantization, len(quantization) > 1, datatype, out,
            _UNUSED if on_stack else np.empty(size, np.uint8), on_stack, rows, claimed, portion,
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
