"""From definitions to something to call. Only this package packs weights and runs kernels."""

from sparse8.kernels import ISA, cpu, warm_up
from sparse8.kernels.planner import Usage
from sparse8.kernels.threads import THREAD_POOL, set_num_threads, usable_cores
from sparse8.runtime.benchmark import Comparison, compare, medians, sample_inputs
from sparse8.runtime.files import build
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.malloc_trim import trim_heap
from sparse8.runtime.model import Model
from sparse8.runtime.network.engine import Network
from sparse8.runtime.network.profiling import StepTime
from sparse8.runtime.network.runners import NetworkPlan
from sparse8.runtime.plans import Plan
from sparse8.runtime.quantization import choose_qparams, dequantize, min_max
from sparse8.runtime.text_model import TextModel

__all__ = [
    "Comparison",
    "Model",
    "Network",
    "NetworkPlan",
    "Plan",
    "SparseLinear",
    "StepTime",
    "TextModel",
    "Usage",
    "build",
    "choose_qparams",
    "compare",
    "cpu_path",
    "dequantize",
    "get_num_threads",
    "is_x86_without_vnni",
    "medians",
    "min_max",
    "sample_inputs",
    "set_num_threads",
    "trim_heap",
    "usable_cores",
    "warm_up",
]


def cpu_path() -> str:
    """The name of the CPU path that the kernels use."""
    return ISA.name


def is_x86_without_vnni() -> bool:
    """Whether this CPU's 8-bit dot products saturate, whichever path is chosen."""
    return cpu.machine() == "x86_64" and not any("vnni" in name for name in cpu.available())


def get_num_threads() -> int:
    return THREAD_POOL.count
