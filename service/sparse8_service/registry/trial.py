"""Tries a network out in a child process: before the server trusts it, and to find an example."""

import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from sparse8 import formats, runtime
from sparse8.errors import FormatError, LimitError, Sparse8Error, option
from sparse8.spec import ModelState
from sparse8_service.registry.conversion import read_stored
from sparse8_service.registry.example_inputs import Shapes, candidate_shapes, example_value
from sparse8_service.registry.signature import DTYPES, signature_of

# Besides one call's tensors: the libraries, and the copies that loading makes of the file.
_SPARE_BYTES, _FILE_COPIES = 2**30, 8
_CALL_SECONDS, _EXAMPLE_SECONDS = 1.0, 10.0
_MAX_EXAMPLE_VALUES = 2**21


def try_network(stored: bytes, max_call_bytes: int) -> None:
    network = _load(formats.read_back(stored), len(stored), max_call_bytes)
    # This looks only for a crash. Made-up inputs may be refused where real ones would not be.
    with suppress(Sparse8Error, MemoryError):
        network.execute(network.plan(runtime.sample_inputs(network)), _CALL_SECONDS)


def find_runnable_shapes(stored: bytes, max_call_bytes: int) -> Shapes | None:
    """Shapes of inputs that the network runs on, if any usual ones will do."""
    state = read_stored(stored)
    network, inputs = _load(state, len(stored), max_call_bytes), signature_of(state).inputs
    for shapes in candidate_shapes(inputs, next(iter(state.named_layers.values())).in_features):
        if sum(map(math.prod, shapes.values())) > _MAX_EXAMPLE_VALUES:
            continue
        arrays = {
            each.name: np.full(shapes[each.name], example_value(each), DTYPES[each.datatype])
            for each in inputs
        }
        with suppress(Sparse8Error, MemoryError):
            network.execute(network.plan(arrays), _EXAMPLE_SECONDS)
            return shapes
    return None


def _load(state: ModelState, file_bytes: int, max_call_bytes: int) -> runtime.Network:
    runtime.set_num_threads(1)
    _limit_growth(max_call_bytes + _FILE_COPIES * file_bytes + _SPARE_BYTES)
    try:
        return cast(runtime.Network, runtime.build(state, max_call_bytes))
    except LimitError as error:
        raise FormatError(
            f"loading failed: {error}, which {option('max_call_bytes')} sets"
        ) from None


def _limit_growth(size: int) -> None:
    """Make an allocation fail before the system has to end a process. Only Linux can."""
    if sys.platform == "linux":
        import resource

        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        wanted = data_pages * resource.getpagesize() + size
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or wanted < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
