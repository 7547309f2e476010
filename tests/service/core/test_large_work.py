"""Where large work runs, and what memory it takes."""

import asyncio
import signal
import threading
import tracemalloc

import numpy as np
import pytest

from sparse8 import formats
from sparse8.errors import TensorError
from sparse8.runtime import Model, SparseLinear
from sparse8_service.core.inference.runner import Question
from sparse8_service.core.management import converter
from sparse8_service.errors import RequestError
from sparse8_service.process.child import run_in_child
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.runtime.network.graphs import encoder
from tests.service.calls import file_of, marked
from tests.service.core.operations import infer, upload, upload_file


@pytest.mark.parametrize(
    ("shape", "rows", "dtype", "parameters"),
    [
        ((2, 768), 90_000, "f2", {}),
        ((2, 768), 2_000, "f2", {}),
        ((2, 768), 4_000, "f8", {}),
    ],
)
def test_a_long_call_leaves_the_loop(with_service, monkeypatch, shape, rows, dtype, parameters):
    threads = set()

    def noted(*call, execute=Model.execute):
        threads.add(threading.current_thread())
        return execute(*call)

    async def story(service):
        await upload(service, "m", random_state(*shape, sparsity=0.9))
        await infer(service, {"input": np.zeros((rows, shape[1]), dtype)}, parameters)

    monkeypatch.setattr(Model, "execute", noted)
    with_service(story)
    assert threads
    assert threading.main_thread() not in threads


@pytest.mark.parametrize(
    ("dtype", "parameters"),
    [("f4", {"dynamic": "row"}), ("f2", {"dynamic": "row"}), ("f8", {}), ("u1", PAIRS)],
)
def test_a_call_takes_no_more_than_it_claims(with_service, dtype, parameters):
    state, x = random_state(1, 1, sparsity=0), random_input(3, 1_000_000, 1, dtype=dtype)

    async def story(service):
        await upload(service, "m", state)
        context = service.begin()
        resident = await service.model_to_call("m", None, context)
        with context.claim as claim:
            tracemalloc.start()
            answer = await service.infer(resident, Question({"input": x}, parameters), context)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert peak <= claim.held + 2**20
        if parameters:
            assert peak < answer.nbytes + 2**24
        assert_same(answer.outputs["output"], SparseLinear(state)(x, **parameters))

    with_service(story)


def test_a_bad_value_in_a_later_slice_is_found(with_service):
    async def story(service):
        await upload(service, "m", random_state(1, 1, sparsity=0))
        x = np.zeros((2_000_000, 1), np.float32)
        x[-1] = np.nan
        with pytest.raises(TensorError, match=r"counting from row [1-9].*nan"):
            await infer(service, {"input": x}, {"dynamic": "row"})

    with_service(story)


def test_a_layers_own_dynamic_default_holds_alone_and_merged(with_service):
    state = random_state(16, 32, dynamic="row")
    layer = SparseLinear(state)
    x = random_input(4, 32, dtype="f4") * np.float32([[1], [10], [100], [1000]])
    assert not np.array_equal(layer(x), layer(x, dynamic="tensor"))

    async def story(service):
        await upload(service, "m", state)
        for wishes in [{}], [{}, {"dynamic": "tensor"}, {}]:
            answers = await asyncio.gather(*(infer(service, {"input": x}, each) for each in wishes))
            for answer, wish in zip(answers, wishes, strict=True):
                assert_same(answer.outputs["output"], layer(x, **{"dynamic": "row"} | wish))

    with_service(story)


def test_a_download_claims_what_it_holds(with_service):
    async def story(service):
        await upload(service, "m", random_state(1024, 1024, sparsity=0.99))
        async with service.download("m", None, "qcir") as (data, _, claim):
            assert claim.held == len(data) > 1024 * 1024

    with_service(story)


def test_brackets_among_the_weights_are_not_taken_for_json():
    state = marked(1, channels=50_000)
    state["weight_values"][:] = ord("[")
    assert converter.reads_quickly(file_of(state), "safetensors")
    assert not converter.reads_quickly(b"[" + b"[]," * 60_000, "json")


def test_a_network_that_crashes_its_trial_is_refused(with_service, monkeypatch):
    def crashing(job, *arguments, **limits):
        if job is converter.try_network:
            return run_in_child(signal.raise_signal, 9, **limits)
        return run_in_child(job, *arguments, **limits)

    async def story(service):
        with pytest.raises(RequestError, match="ended by signal"):
            await upload_file(service, "m", formats.write(encoder(), "safetensors"))
        assert await service.index() == []

    monkeypatch.setattr(converter, "run_in_child", crashing)
    with_service(story)
