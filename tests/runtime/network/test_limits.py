from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sparse8 import Network
from sparse8.errors import LimitError, TimeLimitError
from tests.layers import assert_same, random_state
from tests.runtime.network.graphs import WIDTH, encoder, floats, state_of, tokens

LIMIT = 2**24
EXPANDING = """g (float[1, 24] x, int64[2] shape) => (float[1, 24] y) {
    wide = Expand(x, shape)
    narrow = ReduceMax<axes=[0]>(wide)
    y = LAYER a (narrow)
}"""


def expanded_to(nbytes):
    return {"x": floats(1, WIDTH), "shape": np.array([nbytes // (4 * WIDTH), WIDTH])}


def test_a_huge_tensor_is_refused_and_the_network_lives():
    network = Network(state_of(EXPANDING), max_call_bytes=LIMIT)
    expected = network(expanded_to(100))["y"]
    for nbytes in (2 * LIMIT, 10**11, 2**66):
        with pytest.raises(LimitError, match="limit of 16,777,216 bytes"):
            network(expanded_to(nbytes))
        assert_same(network(expanded_to(LIMIT // 2))["y"], expected)


def test_each_network_has_its_own_limit():
    tight, loose = (Network(state_of(EXPANDING), limit) for limit in (LIMIT, 4 * LIMIT))
    loose(expanded_to(2 * LIMIT))
    with pytest.raises(LimitError):
        tight(expanded_to(2 * LIMIT))


def test_calls_that_fit_alone_fit_together():
    network = Network(state_of(EXPANDING), max_call_bytes=LIMIT)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(network, [expanded_to(LIMIT * 3 // 4)] * 24)
    for outputs in others:
        assert_same(outputs["y"], first["y"])


def test_huge_constants_are_refused_when_loaded():
    text = EXPANDING.replace(", int64[2] shape", "").replace("Expand(x", "Expand(one")
    state = state_of(text, {"one": 1.0, "shape": [10**9, WIDTH]})
    with pytest.raises(LimitError, match="more memory"):
        Network(state, max_call_bytes=LIMIT)


def test_our_own_outputs_count():
    text = "g (float[n, 1] x) => (float[n, 4096] y) {\n y = LAYER a (x)\n }"
    network = Network(state_of(text, layers={"a": random_state(4096, 1)}), max_call_bytes=LIMIT)
    network(floats(1000, 1))
    with pytest.raises(LimitError, match="more memory"):
        network(floats(2000, 1))


def test_limits_change_no_answer():
    free, limited, inputs = Network(encoder()), Network(encoder(), LIMIT), tokens(2, 9)
    assert_same(limited.execute(limited.plan(inputs), 60)["hidden"], free(inputs)["hidden"])


def test_an_endless_graph_is_stopped():
    text = """g (float[1, 24] x, int64 turns) => (float[1, 24] y) {
        h = Loop(turns, , x) <
            body = b (int64 i, bool go, float[1, 24] a) => (bool on, float[1, 24] z) {
                on = Identity(go)
                z = Neg(a)
            }>
        y = LAYER a (h)
    }"""
    network, x = Network(state_of(text)), floats(1, WIDTH)
    with pytest.raises(TimeLimitError, match=r"limit of 0\.05 seconds"):
        network.execute(network.plan({"x": x, "turns": 2**60}), seconds=0.05)
    outputs = network.execute(network.plan({"x": x, "turns": 2}), seconds=60)
    assert_same(outputs["y"], network.layers["a"](x))


def test_a_kernel_that_would_overrun_does_not_start():
    text = """g (float[n, 24] x) => (float[n, 24] y) {
        q = LAYER a (x)
        k = Transpose(q)
        scores = MatMul(q, k)
        weights = Softmax(scores)
        y = MatMul(weights, q)
    }"""
    network = Network(state_of(text))
    with pytest.raises(TimeLimitError):
        network.execute(network.plan(np.ones((10**6, WIDTH), np.float32)), seconds=60)
