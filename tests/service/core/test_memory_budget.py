"""Who gets room, on a clock that the tests move."""

import asyncio
from types import SimpleNamespace

import pytest

from sparse8_service.core import memory_budget as budgets
from sparse8_service.core.memory_budget import Budget, Claim, Transfer
from sparse8_service.errors import DisplacedError, OverloadedError, StalledError

MiB = 2**20


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budgets, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def budget():
    return Budget(512 * MiB, "max_queue_bytes")


def fits(budget, size):
    with Claim(budget) as claim:
        try:
            claim.expect(size)
        except OverloadedError:
            return False
    return True


async def sender(budget, declared, sent):
    """A task that has sent part of its body, and its transfer."""
    claim, started = Claim(budget), asyncio.Future()

    async def send():
        with claim, Transfer(claim) as transfer:
            claim.expect(declared)
            claim.take(sent)
            transfer.count(sent)
            started.set_result(transfer)
            await asyncio.Future()

    return asyncio.create_task(send()), await started


@pytest.mark.parametrize("sizes", [[600 * MiB], [512 * MiB], [128 * MiB] * 4])
def test_small_requests_pass_a_full_queue_and_are_bounded_too(budget, sizes):
    for size in sizes:
        Claim(budget).take(size)
    full = budget.used
    assert not fits(budget, 31 * MiB)
    for size in MiB, 2**16, 2**12:
        assert fits(budget, size)
        while fits(budget, size):
            Claim(budget).take(size)
    assert budget.used <= full + 32 * MiB


def test_small_requests_keep_no_large_one_out(budget):
    Claim(budget).take(MiB)
    large = Claim(budget)
    large.expect(600 * MiB)
    large.take(600 * MiB)
    Claim(budget).take(MiB)
    large.take(100 * MiB)
    assert not fits(budget, 600 * MiB)


def test_a_promise_is_kept_against_later_requests(budget):
    with Claim(budget) as early:
        early.expect(400 * MiB)
        assert not fits(budget, 200 * MiB)
        Claim(budget).take(112 * MiB)
        early.take(400 * MiB)
    assert (budget.used, budget.promised) == (112 * MiB, 0)


def test_a_sender_that_sends_nothing_loses_its_promise(budget, clock):
    async def story():
        task, _ = await sender(budget, 600 * MiB, 0)
        assert not fits(budget, 100 * MiB)
        clock.now += 2
        assert fits(budget, 100 * MiB)
        assert not task.cancelling()

    asyncio.run(story())


def test_a_trickle_gives_way_but_only_to_what_needs_its_room(budget, clock):
    async def story():
        task, transfer = await sender(budget, 600 * MiB, 513 * MiB)
        for _ in range(3):
            clock.now += 2
            transfer.count(1)
        assert fits(budget, 1000)
        assert not task.cancelling()
        assert fits(budget, 100 * MiB)
        with pytest.raises(DisplacedError):
            await task
        assert (budget.used, budget.promised, budget.transfers) == (0, 0, set())

    asyncio.run(story())


def test_a_sender_that_keeps_pace_keeps_its_room(budget, clock):
    async def story():
        _, transfer = await sender(budget, 500 * MiB, 0)
        for _ in range(100):
            clock.now += 0.5
            transfer.count(MiB)
            assert not fits(budget, 100 * MiB)

    asyncio.run(story())


def test_nobody_is_displaced_in_vain(budget, clock):
    async def story():
        task, _ = await sender(budget, 10 * MiB, 10 * MiB)
        Claim(budget).take(500 * MiB)
        clock.now += 10
        assert not fits(budget, 100 * MiB)
        assert not task.cancelling()

    asyncio.run(story())


def test_a_byte_now_and_then_does_not_put_off_the_timeout(budget, clock, monkeypatch):
    async def story():
        monkeypatch.setattr(budgets, "STALL_SECONDS", 0.6)
        (trickling, trickle), (slow, link) = [await sender(budget, MiB, 0) for _ in range(2)]
        for _ in range(7):
            clock.now += 0.09
            trickle.count(1)
            link.count(200)
        chore = asyncio.create_task(budget.keep_dropping_stalled())
        with pytest.raises(StalledError, match="after 7 bytes"):
            await trickling
        assert not slow.cancelling()
        chore.cancel()

    asyncio.run(story())
