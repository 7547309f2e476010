"""The entry points and variables that need a process of their own."""

import os
import signal
import subprocess
import sys

from tests.release.harness import FIXTURES, environment, recorded, run, wait_for

CALL = """
import numpy, sparse8
sparse8.set_num_threads(n=2)
print(sparse8.load("layer.json")(numpy.load("arrays.npz")["int8"]).tolist())
"""
WITHOUT_RAY = """
import sys, unittest.mock
ray = unittest.mock.MagicMock()
sys.modules.update({"ray": ray, "ray.serve": ray.serve})
from sparse8_service.ray_app import app
assert ray.serve.deployment.called
"""


def assert_starts_to_fill(folder, *arguments, **variables):
    """Python with these arguments writes to `folder`. It is stopped then, as compiling is slow."""
    command, env = [sys.executable, *arguments], environment(**variables)
    with subprocess.Popen(command, cwd=FIXTURES, env=env, start_new_session=True) as process:
        try:
            wait_for(lambda: process.poll() is not None or any(folder.iterdir()))
            assert process.poll() in (None, 0)
            assert any(folder.iterdir())
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_a_forced_cpu_path_and_a_prebuilt_directory_with_nothing_in_it(tmp_path):
    """tests/container starts from a full one."""
    variables = {"SPARSE8_ISA": "portable", "SPARSE8_PREBUILT": tmp_path}
    result = run(sys.executable, "-c", CALL, cwd=FIXTURES, **variables)
    assert result.stdout == f"{recorded('layer', 'int8').tolist()}\n", result.stderr


def test_an_unknown_cpu_path_is_refused():
    result = run(sys.executable, "-c", CALL, cwd=FIXTURES, SPARSE8_ISA="nonsense")
    assert result.returncode == 1
    assert "SPARSE8_ISA" in result.stderr


def test_the_cache_directory(tmp_path):
    assert_starts_to_fill(tmp_path, "-c", CALL, SPARSE8_CACHE_DIR=tmp_path)


def test_prebuild(tmp_path):
    """tests/container runs it to the end."""
    assert_starts_to_fill(tmp_path, "-m", "sparse8.kernels.prebuild", tmp_path)


def test_the_ray_app_imports():
    """With a stand-in for Ray; tests/cluster runs it on the real one."""
    result = run(sys.executable, "-c", WITHOUT_RAY)
    assert result.returncode == 0, result.stderr
