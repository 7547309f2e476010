import uuid

import pytest

from tests.service.calls import connect


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as client:
        yield client


@pytest.fixture
def name():
    return f"m{uuid.uuid4().hex}"
