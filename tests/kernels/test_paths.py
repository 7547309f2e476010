"""The choice of a CPU path, and the instructions that it compiles to."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from sparse8.kernels import cpu

HERE = Path(__file__).parent


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
    )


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
