"""A bound on the bytes that requests hold at once.

A request whose size is known asks for all its room before it is read. Room that a slow client
holds goes to whoever needs it, and a sixteenth more than the limit is kept for small requests.
"""

import asyncio
from time import monotonic
from typing import Self

from sparse8.errors import Sparse8Error
from sparse8_service.errors import DisplacedError, OverloadedError, StalledError

# A number's text takes up to about this many times its own size.
JSON_GROWTH = 4
#: A body up to this size mostly comes with its headers, so nothing is saved by refusing it early.
SMALL_BYTES = 2**16
#: Bytes a second. When room is wanted, a client that is these many seconds behind this pace loses
#: the room that it has yet to fill, and then all of it.
PACE, LAPSE_SECONDS, DISPLACE_SECONDS = 2**20, 1.0, 5.0
#: A client that is this far behind even this pace is dropped in any case.
TRICKLE, STALL_SECONDS = 2**10, 60.0
_RESERVE_SHARE = 16
# What uses the reserve leaves this many times its own size, for smaller ones.
_RESERVE_LEFT = 3


class Budget:
    def __init__(self, limit: int, setting: str) -> None:
        self.limit = limit
        self.setting = setting
        self.reserve = limit // _RESERVE_SHARE
        #: The bytes that requests hold, and those that more of them will need.
        self.used = 0
        self.promised = 0
        #: The most that was held at once, since someone last set this to 0.
        self.peak = 0
        #: The last claim that passed the limit because it was alone.
        self.lone: Claim | None = None
        self.transfers: set[Transfer] = set()

    async def keep_dropping_stalled(self) -> None:
        """One timer for all: a timer for each would add a tenth to a small call."""
        while True:
            await asyncio.sleep(STALL_SECONDS / 60)
            for transfer in list(self.transfers):
                if monotonic() - transfer.alive_at > STALL_SECONDS:
                    transfer.end(StalledError(transfer.moved, STALL_SECONDS))


class Claim:
    """One request's share of a budget, given back when its `with` block ends."""

    __slots__ = ("budget", "held", "promised")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.held = 0
        self.promised = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self.budget.used -= self.held
        self.budget.promised -= self.promised
        self.held = self.promised = 0

    def check(self, size: int) -> None:
        """Refuse if `size` more would not fit."""
        budget = self.budget
        if budget.used + budget.promised + size > budget.limit:
            self._make_room(size)

    def expect(self, size: int) -> None:
        """Set aside room for later takes, or refuse now."""
        self.check(size)
        self.budget.promised += size
        self.promised += size

    def take(self, size: int) -> None:
        if size > self.promised:
            self.check(size - self.promised)
        if self.promised:
            self.give_up_promise(min(size, self.promised))
        self.budget.used += size
        self.held += size
        self.budget.peak = max(self.budget.peak, self.budget.used)

    def give_up_promise(self, size: int) -> None:
        self.budget.promised -= size
        self.promised -= size

    def _make_room(self, size: int) -> None:
        budget = self.budget
        if not self._fits(size):
            now = monotonic()
            others = [each for each in budget.transfers if each.claim is not self]
            for transfer in others:
                if now - transfer.on_pace_at > LAPSE_SECONDS:
                    transfer.claim.give_up_promise(transfer.claim.promised)
            slow = [each for each in others if now - each.on_pace_at > DISPLACE_SECONDS]
            if not self._fits(size, freed=sum(each.claim.held for each in slow)):
                raise OverloadedError(
                    f"the server is busy: requests in flight need {budget.used + budget.promised} "
                    f"bytes, this one needs {size} more, and {budget.setting} is {budget.limit}; "
                    "try again shortly"
                )
            for transfer in sorted(slow, key=lambda each: each.claim.held, reverse=True):
                if not self._fits(size):
                    transfer.end(DisplacedError(transfer.moved, PACE))
        if self.held + self.promised + size > budget.limit:
            budget.lone = self

    def _fits(self, size: int, freed: int = 0) -> bool:
        """A request that is alone but for small ones always fits, or it never could."""
        budget = self.budget
        mine = self.held + self.promised + size
        total = budget.used + budget.promised + size - freed
        if total <= budget.limit or total - mine <= budget.reserve:
            return True
        lone = budget.lone.held + budget.lone.promised if budget.lone else 0
        return total + _RESERVE_LEFT * mine <= max(budget.limit, lone - freed) + budget.reserve


class Transfer:
    """A `with` block that waits for a claim's client to send or to read, and may be ended."""

    __slots__ = ("_error", "_task", "alive_at", "claim", "moved", "on_pace_at")

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.moved = 0
        #: How far the client has kept each pace. It earns no credit by running ahead.
        self.on_pace_at = self.alive_at = monotonic()
        self._task = asyncio.current_task()
        self._error: Sparse8Error | None = None

    def __enter__(self) -> "Transfer":
        self.claim.budget.transfers.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.claim.budget.transfers.discard(self)
        if self._error and self._task and not self._task.uncancel():
            raise self._error from None

    def count(self, size: int) -> None:
        now = monotonic()
        self.moved += size
        self.on_pace_at = min(now, self.on_pace_at + size / PACE)
        self.alive_at = min(now, self.alive_at + size / TRICKLE)

    def end(self, error: Sparse8Error) -> None:
        """Free the claim at once, and raise `error` in the block."""
        assert self._task
        self.claim.budget.transfers.discard(self)
        self.claim.release()
        self._error = error
        self._task.cancel()
