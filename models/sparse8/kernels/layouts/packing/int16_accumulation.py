"""Finds the steps whose products can be added in 16 bits, on CPU paths that saturate there.

Such a path multiplies by pairs of weights into int16, and then widens. With inputs up to 255 that
is exact if, in each 16-bit lane, the positive weights sum to at most 128 and so do the negative
ones. Two steps that pass this test together are a *couple*: they need no sign trick, and are
widened once. Trained weights are mostly small, so most of their steps find a partner.
"""

from typing import NamedTuple

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.pointers import Ints, Longs, SignedBytes, aligned_zeros, local
from sparse8.kernels.cpu import ISA
from sparse8.spec.values import Array

MOST_LOAD = 128
#: A word holds four 16-bit loads. Adding `_HEADROOM` sets the top bit of each that is too great.
_EACH = 0x0001_0001_0001_0001
_HEADROOM, _TOP_BITS = (0x7FFF - MOST_LOAD) * _EACH, 0x8000 * _EACH - 2**64
_MOST_WORDS = 16
#: How many steps may wait for a partner at once.
_WAITING = 24
_WAITING_WORDS = (_WAITING + 1) * _MOST_WORDS


class Coupling(NamedTuple):
    #: The steps, reordered within each piece: first its couples, then those left alone.
    order: Array
    #: For each piece, how many of its steps are in couples.
    coupled: Array


def couple(weights: Array, per_lane: int, firsts: Array, lengths: Array) -> Coupling:
    """`weights` is int8 `[step, ...]`, with `per_lane` neighbours in each 16-bit lane."""
    coupling = Coupling(np.arange(len(weights), dtype=np.int32), np.zeros(len(firsts), np.int64))
    if ISA.saturates:
        lanes = weights.shape[1] // per_lane
        _couple.call(weights, lanes, per_lane, len(firsts), firsts, lengths, *coupling)
    return coupling


def lone_corrections(
    weights: Array, coupling: Coupling, pieces: tuple[Array, Array, Array], channels: int
) -> Array | None:
    """What each channel's sum lacks where only its lone steps use the sign trick.

    `weights` is int32 `[step, height]`. `pieces` has their first channels, first steps and lengths.
    """
    if not ISA.saturates:
        return None
    corrections = aligned_zeros((channels,), np.int32)
    _add_corrections.call(
        weights, weights.shape[1], len(coupling.coupled), *pieces, *coupling, corrections
    )
    return corrections


def small_corrections(channels: int) -> Array | None:
    """The same, for a layout that never uses the sign trick."""
    return aligned_zeros((channels,), np.int32) if ISA.saturates else None


@inlined
def _weigh(weights: SignedBytes, lanes: int, per_lane: int, loads: Longs) -> None:
    for word in range((lanes + 1) >> 1):
        loads[word] = 0
    for lane in range(lanes):
        first = int(np.int64(weights[lane * per_lane]))
        second = int(np.int64(weights[lane * per_lane + per_lane - 1])) * (per_lane - 1)
        positive, negative = max(first, 0) + max(second, 0), max(-first, 0) + max(-second, 0)
        loads[lane >> 1] |= (positive | negative << 16) << 32 * (lane & 1)


@inlined
def _too_heavy(loads: Longs, others: Longs, words: int) -> bool:
    excess = 0
    for word in range(words):
        excess |= loads[word] + others[word] + _HEADROOM
    return excess & _TOP_BITS != 0


@Kernel
def _couple(
    weights: SignedBytes,
    lanes: int,
    per_lane: int,
    pieces: int,
    firsts: Longs,
    lengths: Longs,
    order: Ints,
    coupled: Longs,
) -> None:
    """Each step takes the first waiting one that it fits with, or else waits itself."""
    words = (lanes + 1) >> 1
    waiting, waiting_loads = local(np.int64, _WAITING), local(np.int64, _WAITING_WORDS)
    nothing = local(np.int64, _MOST_WORDS)
    for word in range(words):
        nothing[word] = 0
    for piece in range(pieces):
        front, back, count = firsts[piece], firsts[piece] + lengths[piece], 0
        for step in range(firsts[piece], firsts[piece] + lengths[piece]):
            loads = waiting_loads + count * words
            _weigh(weights + step * lanes * per_lane, lanes, per_lane, loads)
            if _too_heavy(loads, nothing, words):
                back -= 1
                order[back] = step
                continue
            seat = 0
            while seat < count and _too_heavy(loads, waiting_loads + seat * words, words):
                seat += 1
            if seat < count:
                order[front], order[front + 1] = waiting[seat], step
                front += 2
                count -= 1
                waiting[seat], loads = waiting[count], waiting_loads + count * words
            elif count < _WAITING:
                waiting[count] = step
                count += 1
                continue
            else:
                seat, back = step % _WAITING, back - 1
                order[back], waiting[seat] = waiting[seat], step
            for word in range(words):
                waiting_loads[seat * words + word] = loads[word]
        for seat in range(count):
            order[front + seat] = waiting[seat]
        coupled[piece] = front - firsts[piece]


@Kernel
def _add_corrections(
    weights: SignedBytes,
    height: int,
    pieces: int,
    channels: Longs,
    firsts: Longs,
    lengths: Longs,
    order: Ints,
    coupled: Longs,
    corrections: Ints,
) -> None:
    for piece in range(pieces):
        for at in range(firsts[piece] + coupled[piece], firsts[piece] + lengths[piece]):
            step = weights + 4 * height * np.int64(order[at])
            for place in range(4 * height):
                lost = 128 * step[place] - min(step[place], 0)
                corrections[channels[piece] + (place >> 2)] += lost
