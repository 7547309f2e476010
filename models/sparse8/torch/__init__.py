"""sparse8's layers inside a PyTorch module. It needs the `torch` extra."""

from sparse8.torch.compressing import compress
from sparse8.torch.converting import convert
from sparse8.torch.exporting import export
from sparse8.torch.modules import Linear

__all__ = ["Linear", "compress", "convert", "export"]
