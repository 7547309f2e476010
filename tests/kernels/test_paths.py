"""Every CPU path passes the kernel tests and gives the same bits. A process runs only one path."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from sparse8.kernels import cpu

HERE = Path(__file__).parent
RUNTIME_TESTS = ["call", "quantization", "csr", "golden"]
SUITE = [
    HERE / "test_kernels.py",
    HERE / "test_float_stages.py",
    HERE / "test_operators.py",
    HERE / "test_planner.py",
    *(HERE.parent / f"runtime/test_{n}.py" for n in RUNTIME_TESTS),
]
VNNI = ["avx512vnni", "avxvnni"]
EMULATED = ["avx2", "neon"]


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
    )


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", [name for name in cpu.PATHS if name != cpu.ISA.name])
def test_the_other_paths(name):
    if name in cpu.available():
        plugin, variables = [], {"SPARSE8_ISA": name}
    elif name in VNNI:
        plugin, variables = ["-p", "tests.emulated.modelled"], {"SPARSE8_MODELLED_ISA": name}
    else:
        elsewhere = "; `make test-emulated` runs it" if name in EMULATED else ""
        pytest.skip(f"this CPU lacks {name}{elsewhere}")
    result = python("-m", "pytest", "-qx", *plugin, *SUITE, **variables)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM compiles only for the host's kind")
@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx512vnni", r"vpdpbusd.*zmm"), ("avxvnni", r"\{vex\}\s+vpdpbusd.*ymm")],
)
def test_the_vnni_paths_compile_to_their_instruction(tmp_path, name, instruction):
    script = f"""
import re
from sparse8.kernels.layouts import dense, grouped, windowed
for stage in (windowed.MULTIPLIES[1], dense.MULTIPLIES[4], grouped.MULTIPLIES[1][16]):
    assert re.search({instruction!r}, stage.load()._library.get_asm_str()), stage.name
"""
    target = cpu.baseline_environment(cpu.PATHS[name])
    result = python("-c", script, **target, SPARSE8_ISA=name, SPARSE8_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr


def test_an_unknown_path_is_refused():
    result = python("-c", "from sparse8 import SparseLinear", SPARSE8_ISA="mmx")
    assert "SPARSE8_ISA is 'mmx'; on this CPU it must be one of" in result.stderr


@pytest.mark.parametrize(
    ("system", "machine", "names"),
    [
        ("Darwin", "arm64", ["neon", "portable"]),
        ("Darwin", "x86_64", ["portable"]),
        ("Linux", "aarch64", ["portable"]),
    ],
)
def test_only_apple_silicon_has_neon_when_llvm_lists_no_features(
    monkeypatch, system, machine, names
):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(cpu.codegen, "get_host_cpu_features", lambda: "")
    monkeypatch.setattr(cpu.config, "CPU_FEATURES", None)
    assert cpu.available() == names
