"""Pack, multiply, output stage. Nothing here checks bounds: only validated data may enter.

channel   an output feature, one row of the weight matrix
row       one input vector of the batch
group     four neighbouring input features, the unit of a dot-product instruction
lane      one 32-bit element of a vector register
band      the channels that a kernel computes side by side
strip     the 256 channels whose sums stay in cache between the multiply and the output stage
tile      the rows that one pass computes together
panel     a tile's input, laid out for the kernel that reads it
chunk     the input features whose part of a panel fits the first-level cache
"""

from importlib import import_module

from sparse8.kernels.isa import ISA
from sparse8.kernels.jit import Kernel

__all__ = ["ISA", "warm_up"]


def warm_up() -> None:
    """Compile every kernel, or load it from the disk cache, so that no later call waits."""
    for module in ("csr", "floats", "packed"):
        import_module(f"{__name__}.{module}")
    for kernel in Kernel.registry:
        kernel.load()
