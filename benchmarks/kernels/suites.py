"""The measurements. Each suite yields cells: a case, a batch, and each contender's seconds."""

import itertools
import tempfile
from time import perf_counter

import numpy as np
import scipy.sparse

import sparse8
from benchmarks.kernels import peers, timing
from benchmarks.kernels.peers import Case
from sparse8.kernels import ISA
from sparse8.kernels.threads import TEAM
from tests import reference
from tests.servers import running_server

SHAPES = [(768, 768), (3072, 768), (768, 3072), (4096, 4096), (1009, 1531)]
SPARSITIES = [0.7, 0.8, 0.9, 0.95]
BATCHES = [1, 4, 16, 64, 256]
BETWEEN = {2: 4, 7: 16, 17: 64, 33: 64, 65: 256, 100: 256}
OURS, SPARSE, PEAK = "sparse8", "PyTorch sparse", "peak"


def _input(case, rows, dynamic=False):
    # Seven bits: above that, the peers' int16 pair sums saturate on some CPUs.
    rng = np.random.default_rng(1)
    if dynamic:
        return rng.normal(size=(rows, case.shape[1])).astype(np.float32)
    return rng.integers(0, 128, (rows, case.shape[1]), np.uint8)


def _check(name, result, expected):
    """Ours must be exact. A peer must be close: within a step, or 5% for float results."""
    result = peers.as_array(result)
    if name == OURS:
        np.testing.assert_array_equal(result, expected, strict=True)
    elif expected.dtype == np.uint8:
        np.testing.assert_allclose(result.astype(int), expected, atol=1, err_msg=name)
    else:
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        assert error < 0.05, f"{name} is off by {error:.0%}"


def _cell(case, rows, seconds):
    fields = {"shape": case.shape, "sparsity": case.sparsity, "stored": case.stored}
    return fields | {"batch": rows, "seconds": seconds}


def _compare(sparsities, contenders, block=(1, 4), dynamic=False, extras=None):
    for shape, sparsity in itertools.product(SHAPES, sparsities):
        case = Case(shape, sparsity, block)
        entrants, state = (
            {OURS: peers.ours(case, dynamic), **contenders(case)},
            case.layer.to_state(),
        )
        x = _input(case, max(BATCHES), dynamic)
        static = None if dynamic else reference.call(state, x, **case.parameters)
        for rows in BATCHES:
            expected = reference.call(state, x[:rows]) if dynamic else static[:rows]
            calls = {name: bind(x[:rows]) for name, bind in entrants.items()}
            for name, call in calls.items():
                _check(name, call(), expected)
            yield _cell(case, rows, timing.medians(calls | (extras or {})))


def _sparse_peer(case):
    return {SPARSE: peers.torch_sparse(case)}


def grid():
    peak = {PEAK: timing.peak_loop} if ISA.name in timing.PEAK_INSTRUCTIONS else {}
    for cell in _compare(
        SPARSITIES, lambda case: _sparse_peer(case) | peers.dense_peers(case), extras=peak
    ):
        seconds = cell["seconds"]
        if peak:
            cell["peak"] = timing.PEAK_LOOP_MACS / seconds.pop(PEAK)
        yield cell


def avx2():
    assert ISA.name == "avx2"
    return _compare(SPARSITIES, _sparse_peer)


def tall():
    return _compare([0.8, 0.9], peers.dense_peers, block=(8, 1))


def unstructured():
    return _compare([0.8, 0.9], peers.dense_peers, block=(1, 1))


def hardly_sparse():
    return _compare([0.0, 0.25, 0.5], peers.dense_peers)


def dynamic():
    return _compare([0.8, 0.9], lambda case: peers.dense_peers(case, dynamic=True), dynamic=True)


def between():
    for shape, sparsity in itertools.product(SHAPES, SPARSITIES):
        case = Case(shape, sparsity)
        bind, x = peers.ours(case), _input(case, max(BATCHES))
        expected = reference.call(case.layer.to_state(), x, **case.parameters)
        for rows, larger in BETWEEN.items():
            calls = {OURS: bind(x[:rows]), "larger": bind(x[:larger])}
            _check(OURS, calls[OURS](), expected[:rows])
            yield _cell(case, rows, timing.medians(calls))


def threads():
    def on(count, call):
        def run():
            if TEAM.count != count:
                sparse8.set_num_threads(count)
            return call()

        return run

    for sparsity in SPARSITIES:
        case = Case((4096, 4096), sparsity)
        call = peers.ours(case)(_input(case, 256))
        calls = {OURS: on(2, call), "one thread": on(1, call)}
        _check(OURS, calls[OURS](), calls["one thread"]())
        yield _cell(case, 256, timing.medians(calls, rounds=31))
    sparse8.set_num_threads(1)


def chain():
    first, second = Case((3072, 768), 0.9), Case((768, 3072), 0.9)
    model = sparse8.Model([first.layer, second.layer])
    for rows in BATCHES:
        x = _input(first, rows, dynamic=True)
        calls = {OURS: lambda x=x: model(x), "in turn": lambda x=x: second.layer(first.layer(x))}
        _check(OURS, calls[OURS](), calls["in turn"]())
        yield _cell(first, rows, timing.medians(calls, rounds=51))


def csr():
    for sparsity, rows in itertools.product([0.8, 0.95], BATCHES):
        case = Case((3072, 768), sparsity)
        weight, x = case.weight.astype(np.float32), _input(case, rows, dynamic=True).T.copy()
        mine, theirs = sparse8.CsrMatrix.from_dense(weight), scipy.sparse.csr_array(weight)
        np.testing.assert_allclose(mine @ x, theirs @ x, rtol=1e-4, atol=1e-2)
        calls = {OURS: lambda m=mine, x=x: m @ x, "SciPy": lambda m=theirs, x=x: m @ x}
        yield _cell(case, rows, timing.medians(calls))


def packing():
    """`from_state`, validation included, beside a layer with a tenth of the weights."""
    kinds = [(sparsity, (1, 4)) for sparsity in (0.0, *SPARSITIES)] + [(0.9, (8, 1)), (0.9, (1, 1))]
    for sparsity, block in kinds:
        cases = {
            OURS: Case((4096, 4096), sparsity, block),
            "a tenth": Case((410, 4096), sparsity, block),
        }
        calls = {
            name: lambda state=case.layer.to_state(): sparse8.SparseLinear.from_state(state)  # noqa: B008
            for name, case in cases.items()
        }
        size = {"block": block, "bytes": cases[OURS].layer.nbytes}
        yield _cell(cases[OURS], 0, timing.medians(calls, rounds=5)) | size


def start_up():
    """From launching `sparse8 serve` to its first ready answer."""
    with tempfile.TemporaryDirectory() as cache:
        seconds = {}
        for name in ("cold", "warm"):
            start = perf_counter()
            with running_server(env={"SPARSE8_CACHE_DIR": cache}):
                seconds[name] = perf_counter() - start
    yield {"seconds": seconds}


SUITES = {
    suite.__name__: suite
    for suite in (
        *(grid, between, avx2, tall, unstructured, hardly_sparse, dynamic),
        *(threads, chain, csr, packing, start_up),
    )
}
