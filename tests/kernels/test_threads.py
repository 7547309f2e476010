import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparse8
from sparse8.kernels import fork_join, threads
from sparse8.kernels.compiler.atomics import fetch_add, peek
from sparse8.kernels.compiler.jit import Kernel, Stage
from sparse8.kernels.compiler.pointers import Longs
from tests import reference
from tests.layers import PAIRS, assert_same, random_input, random_state


@pytest.fixture(scope="module")
def large():
    state = random_state(1700, 2000, sparsity=0.5)
    return state, sparse8.SparseLinear.from_state(state)


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    """How many threads each split call had."""
    counts, gather = [], threads.THREAD_POOL.threads_for

    def counted(*job):
        count = gather(*job)
        counts.extend([count] * (count > 1))
        return count

    monkeypatch.setattr(threads.THREAD_POOL, "threads_for", counted)
    sparse8.set_num_threads(3)
    yield counts
    sparse8.set_num_threads(threads.usable_cores())


@pytest.mark.parametrize("rows", [100, 192, 601])
@pytest.mark.parametrize(
    ("dtype", "parameters"), [("u1", PAIRS), ("f4", {"dynamic": "row"}), ("f4", {})]
)
def test_a_split_call_is_exact(large, parts, rows, dtype, parameters):
    (state, layer), x = large, random_input(rows, 2000, dtype=dtype)
    assert_same(layer(x, **parameters), reference.call(state, x, **parameters))
    assert parts[0] > 1


@pytest.mark.parametrize("dynamic", ["row", "tensor"])
@pytest.mark.parametrize("row", [0, 700, 1999])
def test_whichever_thread_meets_a_nan_refuses_the_call(large, parts, dynamic, row):
    x = random_input(2000, 2000, dtype="f4")
    x[row, 5] = np.nan
    with pytest.raises(sparse8.Sparse8Error, match="finite"):
        large[1](x, dynamic=dynamic)
    assert parts[0] > 1


def test_a_helper_takes_the_seat_that_it_is_offered():
    @Stage
    def meet(arrivals: Longs) -> int:
        """Ends only once two threads are in it. The later one fails."""
        position = fetch_add(arrivals, 1)
        while peek(arrivals) < 2:
            pass
        return 7 * position

    Kernel.registry.remove(meet)
    mailbox, done = threads.THREAD_POOL.mailbox, threading.Event()
    mailbox[fork_join.GENERATION] = 1

    def keep_helping():
        while not done.is_set():
            fork_join.worker_loop.call(mailbox)

    with ThreadPoolExecutor(1) as helper:
        helper.submit(keep_helping)
        statuses = [
            threads.THREAD_POOL.run_parallel(meet, np.zeros(1, np.int64), 2) for _ in range(20)
        ]
        done.set()
    assert statuses == [7] * 20


def test_helpers_go_to_sleep_after_a_call(large):
    large[1](random_input(601, 2000), **PAIRS)
    threads.THREAD_POOL._executor.shutdown(wait=True)
    assert threads.THREAD_POOL.mailbox[fork_join.AWAKE] == 0


def test_one_thread_takes_the_work_of_those_that_never_start(large):
    (state, layer), x = large, random_input(601, 2000, seed=5)
    threads.THREAD_POOL._executor.shutdown()
    assert_same(layer(x, **PAIRS), reference.call(state, x, **PAIRS))


def test_a_small_call_is_not_split(large, parts):
    large[1](random_input(2000), **PAIRS)
    assert not parts


def test_many_threads_may_call_at_once(large):
    state, layer = large
    inputs = [random_input(1 + 13 * seed, 2000, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as callers:
        for x, y in zip(inputs, callers.map(lambda x: layer(x, **PAIRS), inputs), strict=True):
            assert_same(y, reference.call(state, x, **PAIRS))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_may_call(large):
    layer, x = large[1], random_input(200, 2000)
    expected = layer(x, **PAIRS)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same(layer(x, **PAIRS), expected), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "150000 100000"}, 1.5),
        (
            "4:memory:/\n3:cpu,cpuacct:/gone",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
        (
            "3:cpu:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            float("inf"),
        ),
    ],
)
def test_the_quota_is_the_tightest_of_the_cgroup_and_its_parents(tmp_path, own, files, cores):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path, tmp_path / "own") == cores


def test_the_default_respects_affinity_and_quota(monkeypatch):
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: {0, 2, 5}, raising=False)
    for quota, count in [(8, 3), (2.5, 2), (0.2, 1)]:
        monkeypatch.setattr(threads, "cpu_quota", lambda quota=quota: quota)
        assert threads.usable_cores() == count


def test_a_bad_count_is_refused():
    with pytest.raises(sparse8.Sparse8Error, match="thread count is 0"):
        sparse8.set_num_threads(0)
