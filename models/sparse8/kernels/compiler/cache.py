"""Compiled kernels on disk: one file each, a SHA-256 of its key and code, and then the code.

Numba's own cache raises on a cut file or a failed write, runs damaged code, reads no folder that it
cannot write, and misses a change in an inlined function. Here each of those is only a miss.
"""

import hashlib
import os
import pickle
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

from sparse8.kernels import cpu

PREBUILT = os.environ.get("SPARSE8_PREBUILT")
#: The definitions whose constants are compiled into kernels.
_CONSTANTS = "spec/activations.py", "spec/parameters.py"
_CHECKSUM_BYTES = 32


@cache
def _folder_name() -> str:
    """Names the CPU path and the text of every kernel file."""
    digest = hashlib.sha256()
    package = Path(__file__).parents[2]
    for source in sorted([*package.glob("kernels/**/*.py"), *map(package.joinpath, _CONSTANTS)]):
        digest.update(source.read_bytes())
    return f"{cpu.ISA.name}-{digest.hexdigest()[:16]}"


class KernelCache:
    """One function's entry, with the two methods that Numba calls on a cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        key = (
            _folder_name(),
            (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag),
            cpu_target.target_context.codegen().magic_tuple(),  # the system, CPU and features
            (function.__module__, function.__qualname__, function.__code__.co_firstlineno),
            function.__code__.co_code,
            dumps(tuple(cell.cell_contents for cell in function.__closure__ or ())),
        )
        self._key = hashlib.sha256(repr(key).encode()).digest()
        self._name = Path(_folder_name(), f"{function.__name__}-{self._key.hex()[:16]}.nbc")
        root = os.environ.get("SPARSE8_CACHE_DIR") or platformdirs.user_cache_dir("sparse8")
        self.path = root / self._name

    def read(self) -> bytes | None:
        for path in [PREBUILT / self._name, self.path] if PREBUILT else [self.path]:
            with suppress(OSError):
                content = path.read_bytes()
                code = content[_CHECKSUM_BYTES:]
                if content[:_CHECKSUM_BYTES] == self._checksum(code):
                    return code
        return None

    def load_overload(self, _signature: Any, context: Any) -> Any:
        code = self.read()
        return CompileResult._rebuild(context, *pickle.loads(code)) if code else None

    def save_overload(self, _signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # addresses in this process
            return
        code = dumps(compiled._reduce())
        draft = self.path.with_name(f"{secrets.token_hex(8)}.tmp")
        with suppress(OSError):
            try:
                draft.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(self._checksum(code) + code)
                draft.replace(self.path)
            finally:
                draft.unlink(missing_ok=True)

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self._key + code).digest()
