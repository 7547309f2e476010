"""From blocks of any shape to each channel's groups: the form that every layout is packed from.

    starts    0           3       5          one a channel, and the end
    indices   2   7   7   0   4              the group's first input feature / 4, rising
    weights   ....,....,....,....,....       four int8 in an int32, zero point subtracted

All-zero groups are dropped. A weight that no longer fits int8 is spread over repeats of its group.
Both arrays have one spare element at the end, which packers may read.
"""

from typing import NamedTuple

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.pointers import Bytes, Ints, Longs, SignedBytes, local, retyped
from sparse8.kernels.constants import CHANNEL_UNIT
from sparse8.spec.state import WEIGHT_OFFSET, LayerState
from sparse8.spec.values import Array

#: Flips the top bit of a group's bytes, which moves them between uint8 and int8.
SIGN_BITS = -0x7F7F7F80


class Groups(NamedTuple):
    starts: Array
    indices: Array
    weights: Array
    in_features: int

    @property
    def channels(self) -> int:
        return len(self.starts) - 1

    @property
    def stored(self) -> int:
        return int(self.starts[-1])

    def sample(self, count: int, length: int) -> "Groups":
        """`count` stretches of `length` channels, spread evenly by their share of the weights."""
        if self.channels <= count * length:
            return self
        marks = (2 * np.arange(count) + 1) * self.starts[-1] // (2 * count)
        firsts = (np.searchsorted(self.starts, marks, "right") - 1) // length * length
        firsts = np.minimum(firsts, self.channels - length)
        edges = [self.starts[first : first + length + 1] for first in firsts]
        starts = np.cumsum(np.concatenate([[0], *map(np.diff, edges)]))
        taken = np.concatenate([*(np.arange(each[0], each[-1]) for each in edges), [0]])
        return Groups(starts, self.indices[taken], self.weights[taken], self.in_features)

    def fill(self) -> float:
        """The share of the groups' weights that are not zero."""
        stored = self.weights[: self.starts[-1]].view(np.int8)
        return int(np.count_nonzero(stored)) / max(1, stored.size)


def from_state(state: LayerState) -> Groups:
    height, width = state.block
    columns, blocks = state.col_block_indices, state.weight_values
    order = state.block_order()
    if order is not None:
        columns, blocks = columns[order], blocks.reshape(-1, height * width)[order]
    zero_points = np.ascontiguousarray(
        np.broadcast_to(state.weight_zero_points, state.out_features)
    )

    groups_a_line = width // 4 if width % 4 == 0 else (width + 6) // 4
    repeats = 3 if zero_points.any() else 1
    most = columns.size * height * groups_a_line * repeats + 1
    starts = np.empty(state.out_features + -state.out_features % CHANNEL_UNIT + 1, np.int64)
    indices, weights = np.empty(most, np.int32), np.empty(most, np.int32)
    count = _collect.call(
        *(state.row_block_indices, columns, blocks, zero_points, height, width),
        *(state.out_features, state.in_features, starts, indices, weights),
    )
    starts[state.out_features :] = count
    return Groups(starts, indices[: count + 1], weights[: count + 1], state.in_features)


@inlined
def _flush(pending: Ints, group: int, indices: Ints, weights: Ints, count: int) -> int:
    while pending[0] | pending[1] | pending[2] | pending[3]:
        packed = 0
        for place in range(4):
            part = min(max(pending[place], -128), 127)
            pending[place] -= part
            packed |= (part & 0xFF) << 8 * place
        indices[count], weights[count] = group, packed
        count += 1
    return count


@Kernel
def _collect(
    offsets: Ints,
    columns: Ints,
    blocks: Bytes,
    zero_points: SignedBytes,
    height: int,
    width: int,
    out_features: int,
    in_features: int,
    starts: Longs,
    indices: Ints,
    weights: Ints,
) -> int:
    pending = local(np.int32, 4)
    pending[0] = pending[1] = pending[2] = pending[3] = 0
    count = 0
    for channel in range(out_features):
        starts[channel] = count
        zero = WEIGHT_OFFSET + zero_points[channel]
        already_groups = zero == WEIGHT_OFFSET and width % 4 == 0
        row, line = divmod(channel, height)
        group = 0
        for block in range(offsets[row], offsets[row + 1]):
            first = columns[block] * width
            stored = blocks + (block * height + line) * width
            if already_groups and first + width <= in_features:
                place = 0
                while place < width:
                    packed = retyped(stored + place, np.int32)[0] ^ SIGN_BITS
                    indices[count], weights[count] = (first + place) >> 2, packed
                    count += packed != 0
                    place += 4
                continue
            for place in range(min(width, in_features - first)):
                if (first + place) >> 2 != group:
                    count = _flush(pending, group, indices, weights, count)
                    group = (first + place) >> 2
                pending[(first + place) & 3] = stored[place] - zero
        count = _flush(pending, group, indices, weights, count)
    return count


def nonzero_weights(groups: Groups) -> tuple[Array, Array, Array]:
    """Where each channel's weights start, and their rising features and their values.

    Four spare elements follow.
    """
    most = 4 * groups.stored + 5
    starts = np.empty_like(groups.starts)
    features, values = np.zeros(most, np.int32), np.zeros(most, np.int8)
    _list_weights.call(*groups[:3], groups.channels, starts, features, values)
    return starts, features, values


@Kernel
def _list_weights(
    group_starts: Longs,
    indices: Ints,
    weights: SignedBytes,
    channels: int,
    starts: Longs,
    features: Ints,
    values: SignedBytes,
) -> None:
    count = 0
    for channel in range(channels):
        starts[channel] = count
        group, end = group_starts[channel], group_starts[channel + 1]
        while group < end:
            after_repeats = group + 1
            while after_repeats < end and indices[after_repeats] == indices[group]:
                after_repeats += 1
            for place in range(4):
                for repeat in range(group, after_repeats):
                    features[count] = 4 * indices[group] + place
                    values[count] = weights[4 * repeat + place]
                    count += values[count] != 0
            group = after_repeats
    starts[channels] = count


def channel_sums(groups: Groups) -> tuple[Array, Array]:
    """Each channel's sum of weights, and of its negative weights alone."""
    sums, negatives = np.empty((2, groups.channels), np.int32)
    _sum_channels.call(groups.starts, groups.weights, groups.channels, sums, negatives)
    return sums, negatives


@Kernel
def _sum_channels(
    starts: Longs, weights: SignedBytes, channels: int, sums: Ints, negatives: Ints
) -> None:
    for channel in range(channels):
        total = negative = 0
        for at in range(4 * starts[channel], 4 * starts[channel + 1]):
            total += weights[at]
            negative += min(weights[at], 0)
        sums[channel], negatives[channel] = total, negative
