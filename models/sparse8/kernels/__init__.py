"""The compiled int8 kernels. Nothing here checks bounds: only validated data may enter.

docs/reference/kernels.md draws the whole, and defines tile, strip, panel, group, step and band.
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
