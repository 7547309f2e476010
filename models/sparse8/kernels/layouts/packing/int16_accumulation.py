"""Finds the steps that can accumulate in int16 without saturating, on x86 without VNNI.

`vpmaddubsw` adds two neighbouring products into an int16, which is then widened. With inputs up to
255 that is exact if, in each 16-bit lane, the positive weights sum to at most 128 and so do the
negative ones. Two steps that pass this test together are *acc16* steps: they need no sign trick,
and are widened once. The others are *acc32* steps. Trained weights are mostly small, so most of
their steps find a partner.
"""

from typing import NamedTuple

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.pointers import Ints, Longs, SignedBytes, aligned_zeros, local
from sparse8.kernels.cpu import ISA
from sparse8.spec.values import Array

MAX_LANE_SUM = 128
#: A word holds four 16-bit sums. Adding `_HEADROOM` sets the top bit of each that is too great.
_EACH = 0x0001_0001_0001_0001
_HEADROOM, _TOP_BITS = (0x7FFF - MAX_LANE_SUM) * _EACH, 0x8000 * _EACH - 2**64
_MOST_WORDS = 16
#: How many steps may wait for a partner at once.
_WAITING = 24
_WAITING_WORDS = (_WAITING + 1) * _MOST_WORDS


class StepOrder(NamedTuple):
    #: The steps, reordered within each piece: first its acc16 steps, then its acc32 steps.
    order: Array
    #: For each piece, how many of its steps are acc16 steps.
    acc16: Array


def match_acc16_steps(weights: Array, per_lane: int, firsts: Array, lengths: Array) -> StepOrder:
    """`weights` is int8 `[step, ...]`, with `per_lane` neighbours in each 16-bit lane."""
    step_order = StepOrder(np.arange(len(weights), dtype=np.int32), np.zeros(len(firsts), np.int64))
    if ISA.saturates:
        lanes = weights.shape[1] // per_lane
        _match_steps.call(weights, lanes, per_lane, len(firsts), firsts, lengths, *step_order)
    return step_order


def sign_trick_corrections(
    weights: Array, step_order: StepOrder, pieces: tuple[Array, Array, Array], channels: int
) -> Array | None:
    """What each channel's sum lacks where only its acc32 steps use the sign trick.

    `weights` is int32 `[step, height]`. `pieces` has their first channels, first steps and lengths.
    """
    if not ISA.saturates:
        return None
    corrections = aligned_zeros((channels,), np.int32)
    _add_corrections.call(
        weights, weights.shape[1], len(step_order.acc16), *pieces, *step_order, corrections
    )
    return corrections


def zero_corrections(channels: int) -> Array | None:
    """The same, for a layout that never uses the sign trick."""
    return aligned_zeros((channels,), np.int32) if ISA.saturates else None


@inlined
def _sum_lanes(weights: SignedBytes, lanes: int, per_lane: int, lane_sums: Longs) -> None:
    for word in range((lanes + 1) >> 1):
        lane_sums[word] = 0
    for lane in range(lanes):
        first = int(np.int64(weights[lane * per_lane]))
        second = int(np.int64(weights[lane * per_lane + per_lane - 1])) * (per_lane - 1)
        positive, negative = max(first, 0) + max(second, 0), max(-first, 0) + max(-second, 0)
        lane_sums[lane >> 1] |= (positive | negative << 16) << 32 * (lane & 1)


@inlined
def _can_saturate(lane_sums: Longs, others: Longs, words: int) -> bool:
    excess = 0
    for word in range(words):
        excess |= lane_sums[word] + others[word] + _HEADROOM
    return excess & _TOP_BITS != 0


@Kernel
def _match_steps(
    weights: SignedBytes,
    lanes: int,
    per_lane: int,
    pieces: int,
    firsts: Longs,
    lengths: Longs,
    order: Ints,
    acc16: Longs,
) -> None:
    """Each step takes the first waiting one that it fits with, or else waits itself."""
    words = (lanes + 1) >> 1
    waiting, waiting_lane_sums = local(np.int64, _WAITING), local(np.int64, _WAITING_WORDS)
    nothing = local(np.int64, _MOST_WORDS)
    for word in range(words):
        nothing[word] = 0
    for piece in range(pieces):
        front, back, count = firsts[piece], firsts[piece] + lengths[piece], 0
        for step in range(firsts[piece], firsts[piece] + lengths[piece]):
            lane_sums = waiting_lane_sums + count * words
            _sum_lanes(weights + step * lanes * per_lane, lanes, per_lane, lane_sums)
            if _can_saturate(lane_sums, nothing, words):
                back -= 1
                order[back] = step
                continue
            slot = 0
            while slot < count and _can_saturate(
                lane_sums, waiting_lane_sums + slot * words, words
            ):
                slot += 1
            if slot < count:
                order[front], order[front + 1] = waiting[slot], step
                front += 2
                count -= 1
                waiting[slot], lane_sums = waiting[count], waiting_lane_sums + count * words
            elif count < _WAITING:
                waiting[count] = step
                count += 1
                continue
            else:
                slot, back = step % _WAITING, back - 1
                order[back], waiting[slot] = waiting[slot], step
            for word in range(words):
                waiting_lane_sums[slot * words + word] = lane_sums[word]
        for slot in range(count):
            order[front + slot] = waiting[slot]
        acc16[piece] = front - firsts[piece]


@Kernel
def _add_corrections(
    weights: SignedBytes,
    height: int,
    pieces: int,
    channels: Longs,
    firsts: Longs,
    lengths: Longs,
    order: Ints,
    acc16: Longs,
    corrections: Ints,
) -> None:
    for piece in range(pieces):
        for at in range(firsts[piece] + acc16[piece], firsts[piece] + lengths[piece]):
            step = weights + 4 * height * np.int64(order[at])
            for place in range(4 * height):
                lost = 128 * step[place] - min(step[place], 0)
                corrections[channels[piece] + (place >> 2)] += lost
