"""The cache is only a cache: whatever is wrong with it costs a compile, and no more."""

import errno
import os
from pathlib import Path

import pytest

from sparse8.kernels.compiler import cache
from sparse8.kernels.compiler.jit import Kernel, Stage

DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
}


def double(x: int) -> int:
    return 2 * x


def triple(x: int) -> int:
    return 3 * x


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSE8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Kernel, "registry", [])
    return tmp_path


@pytest.fixture(params=[Kernel, Stage])
def compiles(request):
    """Loads `double` as a new process would, checks it, and tells whether it had to compile."""

    def load():
        kernel = request.param(double)
        loaded = kernel.load()
        is_stage = isinstance(kernel, Stage)
        assert (loaded.ctypes if is_stage else kernel.call)(21) == 42
        return not (loaded.cache_hits if is_stage else loaded._cache_hits)

    return load


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_replaced(compiles, folder, damage):
    assert compiles()
    (file,) = files(folder)
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_another_kernels_file_is_not_run(compiles):
    other = Kernel(triple)
    other.load()
    other.cache().path.rename(Kernel(double).cache().path)
    assert compiles()


def test_a_folder_in_the_files_place_costs_only_time(compiles, folder):
    Kernel(double).cache().path.mkdir(parents=True)
    assert [compiles(), compiles()] == [True, True]
    assert not files(folder)


def test_a_full_disk_leaves_no_part_of_a_file(compiles, folder, monkeypatch):
    def write_a_little(path, data):
        path.write_text("part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_a_little)
    assert compiles()
    assert not files(folder)


def test_an_unwritable_cache_costs_only_time(compiles, monkeypatch):
    monkeypatch.setenv("SPARSE8_CACHE_DIR", f"{os.devnull}/cache")
    assert compiles()


def test_prebuilt_kernels_are_read_in_place_unless_damaged(compiles, folder, monkeypatch):
    compiles()
    (built,) = files(folder)
    monkeypatch.setattr(cache, "PREBUILT", str(folder))
    monkeypatch.setenv("SPARSE8_CACHE_DIR", str(folder / "own"))
    assert not compiles()
    assert files(folder) == [built]
    built.write_bytes(b"")
    assert [compiles(), compiles()] == [True, False]
