import os
import signal
import time

import pytest

from sparse8_service.errors import RequestError
from sparse8_service.process.child import run_in_child


def test_a_job_runs_in_another_process():
    assert run_in_child(os.getppid) == os.getpid()


def test_a_child_that_is_killed_is_reported():
    with pytest.raises(RequestError, match="signal 9"):
        run_in_child(signal.raise_signal, 9)


def test_a_child_that_takes_too_long_is_ended():
    with pytest.raises(RequestError, match="max_load_seconds"):
        run_in_child(time.sleep, 600, seconds=0.1)


def test_a_fault_comes_back_with_its_traceback_and_prints_nothing(capfd):
    with pytest.raises(ChildProcessError, match="ZeroDivisionError"):
        run_in_child(divmod, 1, 0)
    assert capfd.readouterr() == ("", "")
