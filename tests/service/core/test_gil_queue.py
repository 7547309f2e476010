import asyncio

from sparse8_service.core import gil_queue as module
from sparse8_service.core.gil_queue import GilQueue


def test_short_work_passes_long_work_and_the_loop_goes_round_between():
    async def story():
        turns, order = GilQueue(), []

        async def work(label, seconds):
            async with turns.turn(seconds):
                order.append(label)
                asyncio.get_running_loop().call_soon(order.append, "loop")

        await asyncio.gather(work("first", 9), work("long", 9), work("short", 0))
        assert order == ["first", "loop", "short", "loop", "long", "loop"]

    asyncio.run(story())


def test_work_that_is_cancelled_at_any_moment_passes_its_turn_on():
    async def story(rounds):
        turns = GilQueue()
        _, cancelled, last = (asyncio.create_task(turns.collect([index])) for index in range(3))
        for _ in range(rounds):
            await asyncio.sleep(0)
        cancelled.cancel()
        assert await asyncio.wait_for(last, 30) == [2]

    for rounds in range(5):
        asyncio.run(story(rounds))


def test_a_long_collection_lets_others_in(monkeypatch):
    async def story():
        turns, order = GilQueue(), []
        await asyncio.gather(*(turns.collect(map(order.append, word)) for word in ("abc", "xyz")))
        assert order.index("x") < order.index("c")

    monkeypatch.setattr(module, "TURN_SECONDS", -1)
    asyncio.run(story())
