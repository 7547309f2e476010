"""Batches with padding: each sample gets the answer that it would get alone."""

import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse8
from sparse8 import Network
from sparse8.errors import LimitError, StateError, TensorError, TimeLimitError
from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime.network import batches
from tests.runtime.network.encoders import LONGEST, WIDTH, batch, encoder, sample
from tests.runtime.network.graphs import meaning

LENGTHS = 7, 1, 70, 33, 16
FORMS = [
    ("mean", "sliced", False),
    ("first", "counted", False),
    ("max", "sliced", True),
    ("first", "sliced", True),
    ("tokens", "counted", True),
    ("unknown", "sliced", False),
]


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("form", FORMS)
def test_each_sample_gets_the_graphs_answer(form, ran):
    state, inputs = encoder(*form), batch(*LENGTHS)
    y = Network(state)(inputs)["y"]
    assert bool(ran) == (form[0] == "unknown")
    for row, length in enumerate(LENGTHS):
        expected = meaning(state, sample(inputs, row, length))["y"][0]
        # A last bit may move one activation to the next 8-bit step.
        assert error(y[row, :length] if y.ndim == 3 else y[row], expected) < 2e-3
        assert y.ndim == 2 or not y[row, length:].any()


@pytest.mark.parametrize("int8_attention", [None, True])
@pytest.mark.parametrize("form", FORMS)
def test_bits_depend_on_no_other_sample_padding_piece_or_thread(form, int8_attention, monkeypatch):
    network = Network(encoder(*form, int8_attention=int8_attention))
    lengths = (*LENGTHS, 0, 150, 5)
    inputs = batch(*lengths, width=LONGEST)
    together = network(inputs)["y"]
    assert not together[lengths.index(0)].any()
    for row, length in enumerate(lengths):
        alone = network(sample(inputs, row, length))["y"][0]
        assert_array_equal(together[row][: len(alone)], alone)

    monkeypatch.setattr(batches, "PIECE_TOKENS", 30)
    monkeypatch.setattr("sparse8.kernels.threads.SECONDS_WHEN_ASLEEP", 1e-9)
    before = THREAD_POOL.count
    try:
        for threads in (1, 3):
            sparse8.set_num_threads(threads)
            assert_array_equal(network(inputs)["y"], together)
    finally:
        sparse8.set_num_threads(before)


@pytest.mark.parametrize("relative", [False, True])
def test_attention_is_in_8_bits_only_where_the_model_says_so(relative):
    inputs = batch(33, 160, 66, 47)
    in_float, in_int8 = (
        Network(encoder("tokens", relative=relative, int8_attention=it))(inputs)["y"]
        for it in (None, True)
    )
    for found, expected in zip(in_int8, in_float, strict=True):
        assert 0 < error(found, expected) < 0.02


def test_a_mask_with_gaps_keeps_the_graphs_answer():
    state, inputs = encoder("tokens"), batch(9, 9, 6)
    inputs["mask"][0, :3] = inputs["mask"][1, 4] = 0
    expected = meaning(state, inputs)["y"] * inputs["mask"][..., None]
    assert_allclose(Network(state)(inputs)["y"], expected, atol=0.01)


@pytest.mark.parametrize(("head", "is_packed"), [("mean", True), ("tokens", False)])
def test_a_model_with_no_stored_mask_is_packed_only_if_no_output_shows_it(head, is_packed, ran):
    state = encoder(head, padding_mask=None)
    network, inputs = Network(state), batch(5, 12, 1)
    assert error(network(inputs)["y"], meaning(state, inputs)["y"]) < 2e-3
    assert bool(ran) != is_packed


@pytest.mark.parametrize("head", ["mean", "unknown"])
def test_an_empty_batch_gives_an_empty_answer(head):
    y = Network(encoder(head))({name: np.zeros((0, 4), np.int64) for name in ("ids", "mask")})["y"]
    assert y.shape == ((0, WIDTH) if head == "mean" else (0, 4, WIDTH))


def test_memory_does_not_grow_with_the_batch():
    network, inputs = Network(encoder(), max_call_bytes=2**24), batch(*[LONGEST] * 400)
    network(sample(inputs, 0))
    tracemalloc.start()
    network(inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 2**20 * (1 + THREAD_POOL.count) < inputs["ids"].size * WIDTH * 4 * THREAD_POOL.count
    )


def test_a_packed_call_keeps_to_its_limits():
    state, inputs, cancelled = encoder("tokens"), batch(*[100] * 100), threading.Event()
    with pytest.raises(LimitError, match="memory"):
        Network(state, max_call_bytes=2**20)(inputs)
    network = Network(state)
    with pytest.raises(TimeLimitError):
        network.execute(network.plan(inputs), seconds=1e-6)
    cancelled.set()
    with pytest.raises(LimitError, match="cancelled"):
        network.execute(network.plan(inputs), cancelled=cancelled)


def test_a_position_past_the_table_is_refused():
    inputs = {name: np.ones((2, LONGEST + 1), np.int64) for name in ("ids", "mask")}
    with pytest.raises(TensorError, match="cannot run on the inputs"):
        Network(encoder(positions="counted"))(inputs)


def test_a_profile_lists_the_programs_steps():
    kinds = [step.kind for step in Network(encoder()).profile(batch(*[100] * 30))]
    assert (kinds.count("layer"), kinds.count("quantize"), kinds.count("attention")) == (3, 1, 1)


def test_a_mask_that_is_no_input_is_refused():
    with pytest.raises(StateError, match="padding mask is 'absent'"):
        Network(encoder(padding_mask="absent"))
