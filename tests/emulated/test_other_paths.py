"""Every CPU path passes the kernel tests and gives the same bits. A process runs only one path."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sparse8.kernels import cpu

ROOT = Path(__file__).parents[2]
SUITE = (Path(__file__).parent / "suite.txt").read_text().split()
MODELLED = ["avx512vnni", "avxvnni", "avx512"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", [name for name in cpu.PATHS if name != cpu.ISA.name])
def test_a_path_passes_the_kernel_tests(name):
    if name in cpu.available():
        plugin, variables = [], {"SPARSE8_ISA": name}
    elif name in MODELLED:
        plugin, variables = ["-p", "tests.emulated.modelled"], {"SPARSE8_MODELLED_ISA": name}
    else:
        pytest.skip(f"this CPU lacks {name}; `make test-emulated` runs it")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "--tb=short", *plugin, *SUITE],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
