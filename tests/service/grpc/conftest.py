import pytest

from tests.layers import PAIRS, random_state
from tests.service.calls import upload
from tests.service.grpc.calls import dial
from tests.service.lookups import upload_lookup


@pytest.fixture(scope="module")
def rpc(server, http):
    upload(http, "grpc-layer", random_state(6, 8, **PAIRS)).raise_for_status()
    upload_lookup(http, "grpc-network").raise_for_status()
    with dial(server) as connection:
        yield connection
