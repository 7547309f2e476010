"""All use of ONNX Runtime: its import, its sessions, and their limits on memory and time."""

import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from time import sleep
from typing import Any

import onnx

from sparse8 import forks
from sparse8.errors import LimitError, StateError, TensorError
from sparse8.spec.values import Array

StopCondition = Callable[[], bool]
_FATAL_ONLY = 4
_EXTEND_AS_REQUESTED = 1
_OUT_OF_MEMORY = re.compile(
    "Available memory of|Failed to allocate memory|bad_alloc|Integer overflow|size overflow"
)
#: Status codes, and places in ONNX Runtime's source.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ [^(]*\([^)]*\)( const)? ")
_MAX_REASON = 500
_WATCH_SECONDS = 0.02
_DISABLED_OPTIMIZERS = {
    "ConstantFolding",  # it has no memory limit, so a graph pass folds constants instead
    "GatherToSliceFusion",  # it cuts short a range that should be an error
    "QDQPropagationTransformer",  # it can break an int8 QDQ graph at opset 21
    # They take what only looks like a layer norm. A graph pass finds the real ones.
    *("LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion"),
}
#: A session takes the arena that was registered last.
_REGISTERING = threading.Lock()


class MemoryLimitError(LimitError):
    @classmethod
    def of(cls, max_bytes: float) -> "MemoryLimitError":
        limit = "there is" if math.isinf(max_bytes) else f"its limit of {max_bytes:,} bytes"
        return cls(f"the network needs more memory for one call than {limit}")


@cache
@forks.delayed()
def onnx_runtime() -> Any:
    """The `onnxruntime` module, imported on first use with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def session_options(threads: int) -> Any:
    options = onnx_runtime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # Its threads would go on spinning while ours work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def reason(error: Exception) -> str:
    """What ONNX Runtime said, as one printable line: it quotes names from the graph."""
    text = " ".join(_NOISE.sub("", str(error)[: 4 * _MAX_REASON]).split())
    return "".join(each if each.isprintable() else "?" for each in text[:_MAX_REASON])


class Session:
    """A model that ONNX Runtime has loaded. Its tensors together take at most `max_bytes`.

    `external` has the values of the model's external initializers.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        external: Mapping[str, Array] | None = None,
        max_bytes: float = math.inf,
        threads: int = 1,
        optimize: bool = True,
    ) -> None:
        ort, external = onnx_runtime(), external or {}
        self.threads, self._max_bytes = threads, max_bytes
        options = session_options(threads)
        # Patterns are kept for every shape that was ever seen.
        options.enable_mem_pattern = False
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._values = [ort.OrtValue.ortvalue_from_numpy(array) for array in external.values()]
        options.add_external_initializers(list(external), self._values)
        with forks.delayed(), _REGISTERING:
            if max_bytes < math.inf:
                _register_arena(int(max_bytes))
                options.add_session_config_entry("session.use_env_allocators", "1")
            else:
                # An arena would keep the memory of its largest call for good.
                options.enable_cpu_mem_arena = False
            try:
                self._session = ort.InferenceSession(
                    model.SerializeToString(),
                    options,
                    ["CPUExecutionProvider"],
                    disabled_optimizers=_DISABLED_OPTIMIZERS,
                    enable_fallback=False,
                    read_config_from_model=False,
                )
            except Exception as error:  # its errors have no base class of their own
                if _OUT_OF_MEMORY.search(str(error)):
                    raise MemoryLimitError.of(max_bytes) from None
                raise StateError(f"ONNX Runtime cannot run the graph: {reason(error)}") from None
        self._names = [output.name for output in model.graph.output]
        self._untimed = self._run_options()

    def _run_options(self) -> Any:
        options = onnx_runtime().RunOptions()
        options.log_severity_level = _FATAL_ONLY
        if self._max_bytes < math.inf:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        return options

    @property
    def outputs(self) -> list[Any]:
        """The name, type and shape of each."""
        return list(self._session.get_outputs())

    def run(self, inputs: Mapping[str, Any], must_stop: StopCondition | None = None) -> list[Any]:
        """The outputs in order. The run fails soon after `must_stop` holds."""
        try:
            if must_stop is None:
                return list(self._session.run(self._names, inputs, self._untimed))
            options = self._run_options()
            with _WATCHDOG.watching(options, must_stop):
                return list(self._session.run(self._names, inputs, options))
        except Exception as error:
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
                raise MemoryLimitError.of(self._max_bytes) from None
            raise TensorError(reason(error)) from None


def _register_arena(max_bytes: int) -> None:
    ort = onnx_runtime()
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    ort.create_and_register_allocator(
        ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT),
        ort.OrtArenaCfg({"max_mem": max_bytes, "arena_extend_strategy": _EXTEND_AS_REQUESTED}),
    )


class _Watchdog:
    """Tells ONNX Runtime to stop each run whose condition holds."""

    def __init__(self) -> None:
        self._watched: dict[Any, StopCondition] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @contextmanager
    def watching(self, run_options: Any, must_stop: StopCondition) -> Iterator[None]:
        with self._lock:
            self._watched[run_options] = must_stop
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._watch, name="sparse8", daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                del self._watched[run_options]

    def _watch(self) -> None:
        while True:
            sleep(_WATCH_SECONDS)
            with self._lock:
                if not self._watched:
                    self._thread = None
                    return
                for run_options, must_stop in self._watched.items():
                    run_options.terminate = must_stop()


_WATCHDOG = _Watchdog()
