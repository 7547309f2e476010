import asyncio
from contextlib import ExitStack

import pytest

from sparse8_client import AsyncClient, Client


class Awaited:
    """An `AsyncClient` whose calls are run to their end, so that one test serves both clients."""

    def __init__(self, runner, client):
        self.runner, self.client = runner, client

    def __getattr__(self, method):
        return lambda *args, **options: self.runner.run(
            getattr(self.client, method)(*args, **options)
        )


@pytest.fixture(params=["sync", "async"])
def connect(request):
    with ExitStack() as stack:

        def connect(url, **options):
            if request.param == "sync":
                return stack.enter_context(Client(url, **options))
            client = Awaited(stack.enter_context(asyncio.Runner()), AsyncClient(url, **options))
            stack.callback(client.aclose)
            return client

        yield connect
