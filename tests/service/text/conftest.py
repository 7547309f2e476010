import pytest

from tests.service.calls import connect
from tests.text.serving import text_server as text_server


@pytest.fixture(scope="module")
def http(text_server):
    with connect(text_server) as client:
        yield client
