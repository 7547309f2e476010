"""Pack, multiply, output stage. Nothing here checks bounds: only validated data may enter.

docs/reference/glossary.md defines the words used here, and docs/architecture.md draws the whole.
"""

import pkgutil
from importlib import import_module

from sparse8 import forks
from sparse8.kernels.compiler.jit import Kernel
from sparse8.kernels.cpu import ISA

__all__ = ["ISA", "warm_up"]


@forks.delayed()
def warm_up() -> None:
    """Compile every kernel, or load it from the disk cache, so that no later call waits."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        import_module(module.name)
    for kernel in Kernel.registry:
        kernel.load()
