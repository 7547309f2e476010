import copy
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import sparse8
from sparse8 import Network
from sparse8.errors import LimitError, ParameterError, StateError, TensorError
from sparse8.kernels.fork_join import GENERATION
from sparse8.kernels.threads import THREAD_POOL
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.runtime.network.graphs import (
    WIDTH,
    checked_steps,
    encoder,
    floats,
    meaning,
    state_of,
    tokens,
)

RESIDUAL = """
g (float[n, 24] a, float[n, 24] b) => (float[n, 24] total, float[n, 24] gate) {
    h = LAYER first activation="relu" (a)
    i = LAYER second (h)
    total = Add(i, b)
    gate = LAYER first (b)
}"""


@pytest.fixture(scope="module")
def network():
    return Network(encoder())


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 7), (3, 17), (2, 40)])
def test_an_encoder_leaves_our_steps_only_at_its_ends(batch, length):
    steps = checked_steps(encoder(), tokens(batch, length))
    del steps["reshape"]
    assert steps == {"onnxruntime": 2, "layer": 1, "attention": 1, "layer norm": 1}


def test_it_describes_itself(network):
    assert [tuple(spec) for spec in network.inputs] == [
        (name, np.int64, (None, None), ("batch", "length")) for name in ("ids", "mask")
    ]
    assert [spec.shape for spec in network.outputs] == [(None, None, WIDTH), (None, WIDTH)]
    assert list(network.layers) == ["q", "k", "v"]
    tables = 4 * WIDTH * (100 + 40)
    assert network.nbytes > tables + sum(layer.nbytes for layer in network.layers.values())
    assert network.plan(tokens(8, 40)).cost > network.plan(tokens(1, 4)).cost > 0


@pytest.mark.parametrize("stored", ["tensor", "row"])
@pytest.mark.parametrize("given", [None, "tensor", "row"])
def test_layers_are_exact_in_each_dynamic_mode(stored, given):
    state = state_of(RESIDUAL, dynamic=stored)
    inputs = {"a": floats(5, WIDTH), "b": floats(5, WIDTH, seed=1)}
    outputs = Network(state)(inputs, dynamic=given)
    for name, expected in meaning(state, inputs, given).items():
        assert_same(outputs[name], expected)


def test_samples_are_independent_unless_a_layer_quantizes_them_together():
    network = Network(state_of(RESIDUAL, dynamic="row"))
    inputs = {"a": floats(5, WIDTH), "b": floats(5, WIDTH, seed=1)}
    assert network.plan(inputs).independent
    assert not network.plan(inputs, dynamic="tensor").independent
    assert Network(encoder()).plan(tokens(3, 9), dynamic="row").independent


def test_a_cancelled_call_stops(network):
    cancelled, plan = threading.Event(), network.plan(tokens(2, 9))
    assert_same(network.execute(plan, None, cancelled)["hidden"], network.execute(plan)["hidden"])
    cancelled.set()
    with pytest.raises(LimitError, match="cancelled"):
        network.execute(plan, None, cancelled)


def test_bytes_pass_between_layers():
    text = """g (uint8[n, 24] x) => (int8[n, 24] y) {
        h = LAYER a input_datatype="UINT8" (x)
        y = LAYER b input_datatype="UINT8", output_datatype="INT8" (h)
    }"""
    layers = {name: random_state(WIDTH, WIDTH, seed=ord(name), **PAIRS) for name in "ab"}
    state, x = state_of(text, layers=layers), random_input(3, WIDTH)
    network = Network(state)
    assert_same(network(x), meaning(state, {"x": x})["y"])
    with pytest.raises(ParameterError, match="no effect"):
        network(x, dynamic="row")


def test_a_subset_of_outputs_runs_only_its_steps():
    network = Network(state_of(RESIDUAL))
    inputs = {"a": np.full((2, WIDTH), np.nan, np.float32), "b": floats(2, WIDTH)}
    assert list(network(inputs, outputs=["gate"])) == ["gate"]
    with pytest.raises(TensorError, match=r"in the layer 'first', input\[0, 0\] is nan"):
        network(inputs)
    for outputs in ([], "gate", ["h"], [["gate"]]):
        with pytest.raises(ParameterError, match="'total', 'gate'"):
            network(inputs, outputs=outputs)


def test_outputs_share_no_memory_with_anything():
    text = """g (float[n, 24] x) => (float[n, 24] x, float[2] pair, float[n, 24] y, int64[2] s) {
        y = LAYER a (x)
        s = Shape(x)
    }"""
    network, x = Network(state_of(text, {"pair": [1.0, 2.0]})), floats(3, WIDTH)
    first = network(x)
    expected = copy.deepcopy(first)
    for array in first.values():
        array[...] = 0
    for name, array in network(x).items():
        assert_same(array, expected[name])


def test_subgraphs_sequences_and_other_domains_run_around_layers():
    text = """g (float[n, 24] x, bool flag) => (float[n, 24] y) {
        parts = SequenceConstruct(x, x)
        h = LAYER a (x)
        picked = If(flag) <
            then_branch = t () => (float[n, 24] r) { r = Neg(h) },
            else_branch = e () => (float[n, 24] s) { s = Mul(h, two) }>
        more = SequenceInsert(parts, picked)
        last = SequenceAt(more, minus_one)
        i = LAYER b (last)
        again = SequenceAt(more, minus_one)
        y = Add(i, again)
    }"""
    state = state_of(text, {"two": 2.0, "minus_one": -1})
    for flag in (True, False):
        checked_steps(state, {"x": floats(2, WIDTH), "flag": np.array(flag)})

    text = """g (float[n, 24] x) => (float[n, 24] y) {
        h = com.microsoft.QuickGelu<alpha=0.0>(x)
        y = LAYER a (h)
    }"""
    network, x = Network(state_of(text)), floats(2, WIDTH)
    assert_same(network(x), network.layers["a"](x / 2))


def test_empty_batches_pass():
    empty = np.zeros((0, WIDTH), np.float32)
    assert Network(state_of(RESIDUAL))({"a": empty, "b": empty})["total"].shape == (0, WIDTH)


def test_threads_and_thread_counts_change_nothing(network):
    calls = [tokens(1 + seed % 5, 40 - seed, seed) for seed in range(24)]
    before = THREAD_POOL.count
    try:
        sparse8.set_num_threads(1)
        expected = [network(call)["hidden"] for call in calls]
        sparse8.set_num_threads(3)
        with ThreadPoolExecutor(4) as pool:
            for outputs, hidden in zip(pool.map(network, calls), expected, strict=True):
                assert_same(outputs["hidden"], hidden)
    finally:
        sparse8.set_num_threads(before)


def test_a_pickle_gives_the_same_answers(network):
    inputs = tokens(2, 9)
    assert_same(pickle.loads(pickle.dumps(network))(inputs)["pooled"], network(inputs)["pooled"])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("h = Cast<to=7>(x)", r"'h' is int64, but the graph takes it for float32"),
        ("h = Frobnicate(x)", "ONNX Runtime cannot run the graph.*Frobnicate"),
        ("h = Concat<axis=1>(x, x)", "ONNX Runtime cannot run the graph"),
    ],
)
def test_a_graph_that_cannot_run_is_refused_when_loaded(nodes, message):
    text = f"g (float[n, 24] x) => (float[n, 24] y) {{ {nodes}\n y = LAYER a (h)\n }}"
    with pytest.raises(StateError, match=message):
        Network(state_of(text))


def test_one_setting_gives_both_their_threads_and_neither_spins_while_the_other_works(monkeypatch):
    text = """g (float[n, 24] x) => (float[n, n] y) {
        h = LAYER a (x)
        t = Transpose(h)
        y = MatMul(h, t)
    }"""
    network, before, seen = Network(state_of(text)), THREAD_POOL.count, []
    run = onnxruntime.InferenceSession.run

    def noting(session, *arguments):
        options = session.get_session_options()
        stops = options.get_session_config_entry("session.force_spinning_stop")
        seen.append((options.intra_op_num_threads, stops, THREAD_POOL.mailbox[GENERATION]))
        return run(session, *arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", noting)
    try:
        for threads in (1, 3):
            sparse8.set_num_threads(threads)
            THREAD_POOL.threads_for(1.0)
            network(floats(5, WIDTH))
    finally:
        sparse8.set_num_threads(before)
    assert seen == [(1, "1", 0), (3, "1", 0)]


IMPORTS = """
import os, sys, sparse8

def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print("importing, with", os.environ["ORT_DISABLE_TELEMETRY"])

sys.addaudithook(watch)
sparse8.Network, sparse8.load(sys.argv[1])
print("a chain")
sparse8.load(sys.argv[2])
"""


def test_only_a_network_imports_onnx_runtime_and_with_no_telemetry(network, tmp_path, monkeypatch):
    paths = tmp_path / "chain.onnx", tmp_path / "network.onnx"
    sparse8.save(network.layers["q"], paths[0])
    sparse8.save(network, paths[1])
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    printed = subprocess.check_output([sys.executable, "-c", IMPORTS, *paths], text=True)
    assert printed == "a chain\nimporting, with 1\n"
