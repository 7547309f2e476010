"""The measurements. Each suite yields cells: a case, a batch, and each contender's seconds."""

import itertools
import tempfile
from time import perf_counter

import numpy as np
import scipy.sparse

import sparse8
from benchmarks.kernels import peers, timing
from benchmarks.kernels.cases import Case
from benchmarks.kernels.cells import OURS, SPARSE, cell, cells_of_each, check, random_input
from benchmarks.kernels.model_grid import float_stages, models
from benchmarks.kernels.real_weights import real_weights
from benchmarks.kernels.unpruned import over_unpruned
from sparse8.kernels import ISA
from sparse8.kernels.threads import THREAD_POOL
from tests import reference
from tests.servers import running_server

SHAPES = [(768, 768), (3072, 768), (768, 3072), (4096, 4096), (1009, 1531)]
SPARSITIES = [0.7, 0.8, 0.9, 0.95]
BATCHES = [1, 4, 16, 64, 256]
BETWEEN = {2: 4, 7: 16, 17: 64, 33: 64, 65: 256, 100: 256}
BLOCKS = [(1, 4), (4, 4), (4, 1), (8, 1), (1, 2), (2, 1), (1, 1)]
FEW_ROWS = [1, 2, 3, 4, 5, 7, 9, 12, 16, 17, 24, 33, 64]
PEAK = "peak"


def _compare(sparsities, contenders, extras=None):
    for shape, sparsity in itertools.product(SHAPES, sparsities):
        case = Case(shape, sparsity)
        entrants, x = {OURS: peers.ours(case), **contenders(case)}, random_input(case, max(BATCHES))
        expected = reference.call(case.layer.to_state(), x, **case.parameters)
        for rows in BATCHES:
            calls = {name: bind(x[:rows]) for name, bind in entrants.items()}
            for name, call in calls.items():
                check(name, call(), expected[:rows])
            yield cell(case, rows, timing.medians(calls | (extras or {})))


def _sparse_peer(case):
    return {SPARSE: peers.torch_sparse(case)}


def grid():
    peak = {PEAK: timing.peak_loop} if ISA.name in timing.PEAK_INSTRUCTIONS else {}
    for each in _compare(
        SPARSITIES, lambda case: _sparse_peer(case) | peers.dense_peers(case), extras=peak
    ):
        seconds = each["seconds"]
        if peak:
            each["peak"] = timing.PEAK_LOOP_MACS / seconds.pop(PEAK)
        yield each


def avx2():
    assert ISA.name == "avx2"
    return _compare(SPARSITIES, _sparse_peer)


def blocks():
    """Every block shape on few rows, where a sparse layer is nearest to losing."""
    for shape in SHAPES:
        cases = [Case(shape, 0.8, block) for block in BLOCKS]
        rivals, x = peers.dense_peers(cases[0]), random_input(cases[0], max(FEW_ROWS))
        expected = [reference.call(c.layer.to_state(), x, **c.parameters) for c in cases]
        for rows in FEW_ROWS:
            calls = {name: bind(x[:rows]) for name, bind in rivals.items()}
            for name, call in calls.items():
                check(name, call(), expected[0][:rows])
            for index, case in enumerate(cases):
                calls[index] = peers.ours(case)(x[:rows])
                check(OURS, calls[index](), expected[index][:rows])
            yield from cells_of_each(cases, rows, timing.medians(calls))


def hardly_sparse():
    return _compare([0.0, 0.25, 0.5], peers.dense_peers)


def between():
    for shape, sparsity in itertools.product(SHAPES, SPARSITIES):
        case = Case(shape, sparsity)
        bind, x = peers.ours(case), random_input(case, max(BATCHES))
        expected = reference.call(case.layer.to_state(), x, **case.parameters)
        for rows, larger in BETWEEN.items():
            calls = {OURS: bind(x[:rows]), "larger": bind(x[:larger])}
            check(OURS, calls[OURS](), expected[:rows])
            yield cell(case, rows, timing.medians(calls))


def threads():
    def on(count, call):
        def run():
            if THREAD_POOL.count != count:
                sparse8.set_num_threads(count)
            return call()

        return run

    for sparsity in SPARSITIES:
        case = Case((4096, 4096), sparsity)
        call = peers.ours(case)(random_input(case, 256))
        calls = {OURS: on(2, call), "one thread": on(1, call)}
        check(OURS, calls[OURS](), calls["one thread"]())
        yield cell(case, 256, timing.medians(calls, rounds=31))
    sparse8.set_num_threads(1)


def chain():
    first, second = Case((3072, 768), 0.9), Case((768, 3072), 0.9)
    model = sparse8.Model([first.layer, second.layer])
    for rows in BATCHES:
        x = random_input(first, rows, dynamic=True)
        calls = {OURS: lambda x=x: model(x), "in turn": lambda x=x: second.layer(first.layer(x))}
        check(OURS, calls[OURS](), calls["in turn"]())
        yield cell(first, rows, timing.medians(calls, rounds=51))


def csr():
    for sparsity, rows in itertools.product([0.8, 0.95], BATCHES):
        case = Case((3072, 768), sparsity)
        weight, x = case.weight.astype(np.float32), random_input(case, rows, dynamic=True).T.copy()
        matrix, in_scipy = sparse8.CsrMatrix.from_dense(weight), scipy.sparse.csr_array(weight)
        np.testing.assert_allclose(matrix @ x, in_scipy @ x, rtol=1e-4, atol=1e-2)
        calls = {OURS: lambda m=matrix, x=x: m @ x, "SciPy": lambda m=in_scipy, x=x: m @ x}
        yield cell(case, rows, timing.medians(calls))


def packing():
    """`from_state`, validation included, beside a layer with a tenth of the weights."""
    kinds = [(sparsity, (1, 4)) for sparsity in (0.0, 0.5, *SPARSITIES)]
    kinds += [(0.7, (4, 1)), (0.9, (4, 1)), (0.9, (8, 1)), (0.9, (1, 1))]
    for sparsity, block in kinds:
        cases = {
            OURS: Case((4096, 4096), sparsity, block),
            "a tenth": Case((410, 4096), sparsity, block),
        }
        calls = {
            name: lambda state=case.layer.to_state(): sparse8.SparseLinear.from_state(state)  # noqa: B008
            for name, case in cases.items()
        }
        size = {"bytes": cases[OURS].layer.nbytes}
        yield cell(cases[OURS], 0, timing.medians(calls, rounds=5)) | size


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
        *(models, float_stages, real_weights, grid, between, avx2, blocks, hardly_sparse),
        *(over_unpruned, threads, chain, csr, packing, start_up),
    )
}
