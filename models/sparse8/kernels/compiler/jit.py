"""Compiles kernels on first use, with the signature that their annotations give."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_type_hints

import numba
import platformdirs
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from sparse8.kernels import cpu
from sparse8.kernels.compiler.memory import numba_type

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, and never raise.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False}
#: The definitions whose constants are compiled into kernels.
_CONSTANTS = "spec/activations.py", "spec/parameters.py"
_PREBUILT = os.environ.get("SPARSE8_PREBUILT")

if _PREBUILT:
    os.environ.update(cpu.baseline_environment(cpu.ISA))
    config.reload_config()


@cache
def _temporary_root() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sparse8-")


@cache
def cache_directory() -> Path:
    """Keyed by the CPU path and every kernel file: Numba knows only of the function's own file."""
    digest = hashlib.sha256()
    package = Path(__file__).parents[2]
    for source in sorted([*package.glob("kernels/**/*.py"), *map(package.joinpath, _CONSTANTS)]):
        digest.update(source.read_bytes())
    key = f"{cpu.ISA.name}-{digest.hexdigest()[:16]}"
    directory = Path(
        os.environ.get("SPARSE8_CACHE_DIR") or platformdirs.user_cache_dir("sparse8"), key
    )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        directory = Path(_temporary_root().name, key)
    if _PREBUILT:
        # Numba reads no cache that it cannot write to.
        for built in Path(_PREBUILT, key).glob("*/*"):
            copy = directory / built.parent.name / built.name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists():
                with tempfile.NamedTemporaryFile(dir=copy.parent, delete=False) as partial:
                    partial.write(built.read_bytes())
                shutil.move(partial.name, copy)
    return directory


class Kernel:
    """A function that Python calls, as `kernel.call(...)`, without the GIL.

    Types are not checked: every pointer must be given as a contiguous NumPy array.
    """

    registry: ClassVar[list["Kernel"]] = []

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        hints = get_type_hints(function, include_extras=True)
        self._signature = numba_type(hints.pop("return"))(*map(numba_type, hints.values()))
        self._compiled: Any = None
        # Closures share a name, and Numba's cache would give two of them one symbol.
        constants = (str(cell.cell_contents) for cell in function.__closure__ or ())
        function.__qualname__ = "_".join([function.__name__, *constants])
        self.name = function.__qualname__
        self.registry.append(self)

    def load(self) -> Any:
        with global_compiler_lock:
            if self._compiled is None:
                config.reload_config()
                users_directory, config.CACHE_DIR = config.CACHE_DIR, str(cache_directory())
                try:
                    self._compiled = self._compile()
                finally:
                    config.CACHE_DIR = users_directory
        return self._compiled

    def _compile(self) -> Any:
        options = {"cache": True, "nogil": True, "no_cfunc_wrapper": True, **_OPTIONS}
        return numba.njit(self._signature, **options)(self._function)

    @cached_property
    def call(self) -> Any:
        return self.load().get_overload(self._signature)


class Stage(Kernel):
    """A function that kernels call by address, so that it is compiled once, and only if used."""

    def _compile(self) -> Any:
        return numba.cfunc(self._signature, cache=True, **_OPTIONS)(self._function)

    @cached_property
    def address(self) -> int:
        return int(self.load().address)


def inlined(function: Function) -> Function:
    """A helper that becomes part of each kernel that calls it."""
    register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    return function
