"""Exact, fast inference for sparse int8 linear layers on CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparse8 import forks

if TYPE_CHECKING:
    from sparse8.advice import Sparse8Warning as Sparse8Warning
    from sparse8.compression import compress as compress
    from sparse8.errors import Sparse8Error as Sparse8Error
    from sparse8.kernels.threads import set_num_threads as set_num_threads
    from sparse8.runtime.csr import CsrMatrix as CsrMatrix
    from sparse8.runtime.files import load as load
    from sparse8.runtime.files import save as save
    from sparse8.runtime.layer import SparseLinear as SparseLinear
    from sparse8.runtime.model import Model as Model
    from sparse8.runtime.network.engine import Network as Network
    from sparse8.runtime.quantization import choose_qparams as choose_qparams
    from sparse8.runtime.quantization import dequantize as dequantize
    from sparse8.runtime.quantization import min_max as min_max
    from sparse8.runtime.quantization import quantize as quantize
    from sparse8.runtime.quantization import requantization_scales as requantization_scales
    from sparse8.runtime.quantization import requantize as requantize
    from sparse8.runtime.text_model import TextModel as TextModel

__version__ = "0.2.0"

# Names load on first use, so that reading a file or printing help doesn't wait for Numba.
_HOMES = {
    "CsrMatrix": "runtime.csr",
    "Model": "runtime.model",
    "Network": "runtime.network.engine",
    "Sparse8Error": "errors",
    "Sparse8Warning": "advice",
    "SparseLinear": "runtime.layer",
    "TextModel": "runtime.text_model",
    "choose_qparams": "runtime.quantization",
    "compress": "compression",
    "dequantize": "runtime.quantization",
    "load": "runtime.files",
    "min_max": "runtime.quantization",
    "quantize": "runtime.quantization",
    "requantization_scales": "runtime.quantization",
    "requantize": "runtime.quantization",
    "save": "runtime.files",
    "set_num_threads": "kernels.threads",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sparse8' has no attribute {name!r}")
    with forks.delayed():
        value = globals()[name] = getattr(import_module(f"sparse8.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
