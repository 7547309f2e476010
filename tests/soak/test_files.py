"""A damaged file runs, or gets one of our errors. It never crashes, hangs or fills the memory."""

import ctypes
import multiprocessing
import random
import resource
import signal
import traceback
import warnings

import pytest

import sparse8
from tests.soak.samples import KINDS

FORK = multiprocessing.get_context("fork")
CPU_SECONDS_A_FILE = 20
MEMORY_BYTES = 4 * 2**30
MOST_FAULTS = 10


class Progress(ctypes.Structure):
    """In shared memory, so that it outlives a crash."""

    _fields_ = [("tried", ctypes.c_int), ("loaded", ctypes.c_int)]


def damaged(samples, number):
    rng, sample = random.Random(number), samples[number % len(samples)]
    return sample, rng.choice(sample.mutations)(sample.data, rng)


def try_files(samples, count, progress, folder):
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    while progress.tried < count:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_FILE)
        sample, data = damaged(samples, progress.tried)
        try:
            sample.use(data, folder)
            progress.loaded += 1
        except sparse8.Sparse8Error:
            pass
        except Exception:
            (folder / f"{progress.tried}.txt").write_text(traceback.format_exc())
            raise SystemExit(1) from None
        progress.tried += 1


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files(kind, tmp_path):
    count, make_samples = KINDS[kind]
    samples, progress, faults = make_samples(), FORK.RawValue(Progress), {}
    for sample in samples:
        sample.use(sample.data, tmp_path)
    while progress.tried < count and len(faults) < MOST_FAULTS:
        reader = FORK.Process(target=try_files, args=(samples, count, progress, tmp_path))
        reader.start()
        reader.join()
        if reader.exitcode:
            file = tmp_path / f"{progress.tried}.bin"
            file.write_bytes(damaged(samples, progress.tried)[1])
            faults[file.name] = reader.exitcode
            progress.tried += 1
    print(f"\n{kind}: {progress.tried} files, of which {progress.loaded} loaded")
    assert not faults, f"{tmp_path} has these files, and their tracebacks"
