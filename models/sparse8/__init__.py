"""Exact, fast inference for sparse int8 linear layers on CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparse8.csr import CsrMatrix as CsrMatrix
    from sparse8.errors import Sparse8Error as Sparse8Error
    from sparse8.formats.files import load as load
    from sparse8.formats.files import save as save
    from sparse8.kernels.threads import set_num_threads as set_num_threads
    from sparse8.layer import SparseLinear as SparseLinear
    from sparse8.model import Model as Model
    from sparse8.pruning import compress as compress
    from sparse8.quantization import choose_qparams as choose_qparams
    from sparse8.quantization import dequantize as dequantize
    from sparse8.quantization import min_max as min_max
    from sparse8.quantization import quantize as quantize
    from sparse8.quantization import requantization_scales as requantization_scales
    from sparse8.quantization import requantize as requantize

# Names load on first use, so that reading a file or printing help doesn't wait for Numba.
_HOMES = {
    "CsrMatrix": "csr",
    "Model": "model",
    "Sparse8Error": "errors",
    "SparseLinear": "layer",
    "choose_qparams": "quantization",
    "compress": "pruning",
    "dequantize": "quantization",
    "load": "formats.files",
    "min_max": "quantization",
    "quantize": "quantization",
    "requantization_scales": "quantization",
    "requantize": "quantization",
    "save": "formats.files",
    "set_num_threads": "kernels.threads",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sparse8' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"sparse8.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
