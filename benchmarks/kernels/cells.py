"""What the suites share. A cell is a case, a batch, and each contender's seconds."""

import numpy as np

from benchmarks.kernels import peers

OURS, SPARSE = "sparse8", "PyTorch sparse"
DENSE = "FBGEMM", "oneDNN", "ONNX Runtime", "OpenVINO"


def random_input(case, rows, dynamic=False):
    # Seven bits: above that, the peers' int16 pair sums saturate on some CPUs.
    rng = np.random.default_rng(1)
    if dynamic:
        return rng.normal(size=(rows, case.shape[1])).astype(np.float32)
    return rng.integers(0, 128, (rows, case.shape[1]), np.uint8)


def check(name, result, expected):
    """Ours must be exact. A peer must be close: within a step, or 5% for float results."""
    result = peers.as_array(result)
    if name == OURS:
        np.testing.assert_array_equal(result, expected, strict=True)
    elif expected.dtype == np.uint8:
        np.testing.assert_allclose(result.astype(int), expected, atol=1, err_msg=name)
    else:
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        assert error < 0.05, f"{name} is off by {error:.0%}"


def cell(case, rows, seconds):
    fields = "shape", "sparsity", "block", "is_bell_shaped", "stored"
    return {name: getattr(case, name) for name in fields} | {"batch": rows, "seconds": seconds}


def cells_of_each(cases, rows, seconds):
    """Where many cases took turns with one set of peers: `seconds` has each under its index."""
    of_peers = {name: seconds[name] for name in DENSE if name in seconds}
    for index, case in enumerate(cases):
        yield cell(case, rows, of_peers | {OURS: seconds[index]})
