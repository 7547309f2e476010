"""A fork must not copy a lock that another thread's first call holds."""

import os
import subprocess
import sys

import pytest

from tests.formats.samples import FIXTURES

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

# The first call is held, once, at the audit event that the arguments name.
FORK_DURING_THE_FIRST_CALL = """
import os, signal, sys, threading, time
import sparse8

parent, reached = os.getpid(), threading.Event()

def hold(event, arguments):
    if event == sys.argv[1] and sys.argv[2] in str(arguments[0]) and not reached.is_set():
        reached.set()
        time.sleep(0.3)

sys.addaudithook(hold)
threading.Thread(target=lambda: sparse8.min_max([1, 2])).start()
assert reached.wait(200)
if not os.fork():
    signal.alarm(60)
    os._exit(sparse8.min_max([3, 4]) != (3, 4))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
# A module that is being imported is locked, too.
IMPORTS_THAT_A_FORK_COULD_CUT = """
import sys, numpy, sparse8, sparse8.forks
load, save = sparse8.load, sparse8.save

def report(event, arguments):
    if event == "import" and not sparse8.forks._busy_threads:
        print(arguments[0])

sys.addaudithook(report)
for path in sys.argv[2:]:
    model = load(path)
    for rows in 1, 40:
        model(numpy.ones((rows, model.in_features), "f4"))
    save(model, sys.argv[1])
"""


def python(script, *arguments):
    command = [sys.executable, "-Wignore", "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("event", [("import", "numba.core"), ("open", ".nbc")], ids="-".join)
def test_a_child_forked_during_the_first_call_may_call(event):
    python(FORK_DURING_THE_FIRST_CALL, *event)


def test_no_import_of_a_first_call_is_open_to_a_fork(tmp_path):
    files = [
        "version_1.safetensors",
        "onnx/qdq.onnx",
        "samples/qcir/fc_int8_axis.qcir",
        "samples/pytorch/fbgemm_traced.pt",
    ]
    paths = (FIXTURES / file for file in files)
    assert python(IMPORTS_THAT_A_FORK_COULD_CUT, tmp_path / "saved.json", *paths) == ""
