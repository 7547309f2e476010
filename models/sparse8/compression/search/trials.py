"""Chooses the whole percentages of sparsity to try, and returns the best result."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

#: A guess aims a little under the limit, so that a good guess is the last.
_AIM = 0.98
#: The last guess must not miss, if all before it have.
_SAFE_AIM = 0.7
#: No guess multiplies the expected squared error of the sparsest pass so far by more than this.
_LONGEST_STRIDE = 16
_CASCADE_PERCENTS, _FIRST_CASCADE = (50, 68, 80, 87, 92, 95), 87
#: Of the unpruned model's time. A cascade that takes more needs less sparsity.
_MOSTLY_CLOSE_CALLS = 0.5


def by_bisection(unpruned: T, trial: Callable[[int], T], loss: Callable[[T], float]) -> T:
    """A `loss` of 1 is the limit. It takes seven trials."""
    best = unpruned

    def is_too_sparse(percent: int) -> bool:
        nonlocal best
        if not loss(result := trial(percent)) <= 1:
            return True
        best = result
        return False

    bisect_left(range(1, 100), True, key=is_too_sparse)
    return best


def by_interpolation(
    unpruned: T,
    trial: Callable[[int], T],
    loss: Callable[[T], float],
    expected: Callable[[int], float],
    first_scale: float,
    most_trials: int,
) -> T:
    """The squared loss is taken to be that of quantizing, plus `expected` times an unknown scale.

    Each trial corrects the scale. Once one has passed and one failed, the guess lies between them.
    """
    best, floor, scale = unpruned, loss(unpruned) ** 2, first_scale
    low, high = 0, 100
    excess: dict[int, float] = {}
    for count in range(1, most_trials + 1):
        aim = _AIM if low or count < most_trials else _SAFE_AIM
        room = max(aim**2 - floor, (1 - floor) / 4)
        if low and high < 100 and expected(low):
            share = math.log(room / excess[low]) / math.log(excess[high] / excess[low])
            wanted = expected(low) * (expected(high) / expected(low)) ** share
        else:
            wanted = min(room / scale, _LONGEST_STRIDE * expected(low) or math.inf)
        percent = low + bisect_left(range(low + 1, high), wanted, key=expected)
        if percent == low:
            if count > 1 or high - low < 2:
                break
            percent += 1
        found = loss(result := trial(percent))
        if found <= 1:
            best, low = result, percent
        else:
            high = percent
        excess[percent] = max(min(found, 1e6) ** 2 - floor, room / 100, 1e-12)
        scale = excess[percent] / (expected(percent) or 1e-12)
    return best


def by_descent(trial: Callable[[int], T], time: Callable[[T], float]) -> T:
    """The quickest cascade. More sparsity speeds its first model up, but adds close calls."""
    start = _CASCADE_PERCENTS.index(_FIRST_CASCADE)
    best = first = trial(_FIRST_CASCADE)
    if time(best) < _MOSTLY_CLOSE_CALLS:
        for percent in _CASCADE_PERCENTS[start + 1 :]:
            if time(result := trial(percent)) >= time(best):
                break
            best = result
    for percent in reversed(_CASCADE_PERCENTS[:start]) if best is first else ():
        if time(result := trial(percent)) >= time(best) and time(best) < 1:
            break
        best = result
    return best
