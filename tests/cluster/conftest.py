from contextlib import closing

import psutil
import pytest

from tests.cluster.clusters import S3


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        pytest.exit("these tests run only where the network is loopback alone: make test-cluster")


@pytest.fixture(scope="session")
def s3():
    with closing(S3()) as store:
        store.start()
        yield store
