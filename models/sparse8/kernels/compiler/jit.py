"""Compiles kernels on first use, with the signature that their annotations give."""

import os
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, get_type_hints

import numba
from numba.core import config, sigutils
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from sparse8 import forks
from sparse8.kernels import cpu
from sparse8.kernels.compiler.cache import PREBUILT, KernelCache
from sparse8.kernels.compiler.pointers import numba_type

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, and never raise.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False}

if PREBUILT:
    os.environ.update(cpu.baseline_environment(cpu.ISA))
    config.reload_config()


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
        # Not a cached_property: Python 3.11 locks those, and a fork could copy the lock held.
        self._entry: Any = None
        # Closures share a name, and Numba's cache would give two of them one symbol.
        constants = (str(cell.cell_contents) for cell in function.__closure__ or ())
        function.__qualname__ = "_".join([function.__name__, *constants])
        self.name = function.__qualname__
        self.registry.append(self)

    def load(self) -> Any:
        if self._compiled is None:
            with forks.delayed(), global_compiler_lock:
                if self._compiled is None:
                    config.reload_config()
                    self._compiled = self._compile()
        return self._compiled

    def cache(self) -> KernelCache:
        return KernelCache(self._function)

    def _compile(self) -> Any:
        dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(self._function)
        dispatcher._cache = self.cache()
        self._entry = dispatcher.compile(self._signature)
        dispatcher.disable_compile()
        return dispatcher

    @property
    def call(self) -> Any:
        if self._entry is None:
            self.load()
        return self._entry


class Stage(Kernel):
    """A function that kernels call by address, so that it is compiled once, and only if used."""

    def _compile(self) -> Any:
        signature = sigutils.normalize_signature(self._signature)
        callback = CFunc(self._function, signature, locals={}, options=dict(_OPTIONS))
        callback._cache = self.cache()
        callback.compile()
        return callback

    @property
    def address(self) -> int:
        return int(self.load().address)


def inlined(function: Function) -> Function:
    """A helper that becomes part of each kernel that calls it."""
    register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    return function
