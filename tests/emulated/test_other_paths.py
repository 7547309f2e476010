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
OTHERS = [name for name in cpu.PATHS if name != cpu.ISA.name]
#: Each layout and kernel on one shape, the float stages and PyTorch's answers.
QUICK = "past_a_band or extreme_products or equal_pytorch or every_path_agrees or exponential"

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("name", OTHERS)
def test_a_path_passes_the_kernel_tests(name):
    run_suite(name)


@pytest.mark.parametrize("name", [name for name in OTHERS if cpu.PATHS[name].machine == "x86_64"])
def test_an_x86_path_passes_the_quick_part(name):
    run_suite(name, "-k", QUICK)


def run_suite(name, *options):
    if name in cpu.available():
        plugin, variables = [], {"SPARSE8_ISA": name}
    elif name in MODELLED:
        plugin, variables = ["-p", "tests.emulated.modelled"], {"SPARSE8_MODELLED_ISA": name}
    else:
        pytest.skip(f"this CPU lacks {name}; `make test-emulated` runs it")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "--tb=short", *plugin, *options, *SUITE],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
