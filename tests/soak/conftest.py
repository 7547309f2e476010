"""No test here has a deadline on the clock, so a busy machine makes a run only slower."""

import pytest

import sparse8
from sparse8.kernels import warm_up


@pytest.fixture(scope="session", autouse=True)
def warm():
    """Each server and each reader of files is a fork of this process, and so starts at once."""
    sparse8.set_num_threads(1)
    warm_up()
