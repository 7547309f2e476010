import asyncio

import pytest

from sparse8_service.core.service import Service
from sparse8_service.process.settings import Settings
from sparse8_service.registry.store import open_store


@pytest.fixture
def with_service(tmp_path):
    """Run `story(service)` on a core with no transport."""

    async def tell(story):
        settings = Settings(store=str(tmp_path))
        service = Service(settings, open_store(settings.store))
        async with service.running(), asyncio.timeout(60):
            await story(service)

    return lambda story: asyncio.run(tell(story))
