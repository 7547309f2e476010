"""A network's requests on a real server: sliced, merged, refused and stopped."""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest

from benchmarks.overload.closed_loop import on_the_wire
from benchmarks.overload.encoder import encoder, tokens
from sparse8 import formats, runtime
from sparse8.spec import Metadata
from sparse8_service.process.settings import Settings
from sparse8_service.registry.models import pack
from tests.layers import assert_same
from tests.runtime.network.graphs import WIDTH, state_of
from tests.servers import eventually, running_server, with_patch
from tests.service.calls import assert_refused, connect, metric, named_outputs, named_request
from tests.service.core.holding import new_hold
from tests.service.grpc.calls import dial, message_of, request_of
from tests.text.models import text_state, texts

STATE = encoder(width=32, depth=1)
MASK, OUTPUT = "attention_mask", "sentence_embedding"
HOLDING = """
from sparse8_service.registry.models.network import PackedNetwork
from tests.service.core.holding import Hold

hold, run = Hold({!r}), PackedNetwork.run
PackedNetwork.run = lambda *call: hold.wait_if_wanted() or run(*call)
"""
# A token is estimated at 0.1 ms, whatever it takes, so a batch has room for 250.
PATCH = f"""{HOLDING}
from sparse8_service.core.inference.latency_estimator import Slowdown

Slowdown.observe = lambda *_: None
PackedNetwork.cost = lambda _, plans: sum(plan.inputs["input_ids"].size for plan in plans) * 1e-4
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    (store / "models/m").mkdir(parents=True)
    formats.write_file(STATE, store / "models/m/1.safetensors")
    (store / "models/whole").mkdir()
    per_tensor = STATE.replace(dynamic="tensor", metadata=Metadata())
    formats.write_file(per_tensor, store / "models/whole/1.safetensors")
    flags = "--store", store, "--grpc-port=0", "--max-call-bytes=4MB"
    with (
        new_hold() as hold,
        running_server(*flags, prefix=with_patch(PATCH.format(hold.prefix[-1]))) as server,
        connect(server) as server.http,
        ThreadPoolExecutor(32) as server.pool,
    ):
        server.hold, server.network = hold, runtime.build(STATE)
        yield server


def call(server, inputs, model="m"):
    return server.http.post(f"/v2/models/{model}/infer", **named_request(inputs, binary=True))


def batches(server):
    return metric(server.http, "sparse8_compute_seconds_count")


def assert_right(server, response, inputs):
    assert_same(named_outputs(response)[OUTPUT], server.network(inputs)[OUTPUT])


def test_a_large_request_runs_in_slices(own):
    inputs, before = tokens(101, 100), batches(own)
    assert_right(own, call(own, inputs), inputs)
    assert batches(own) - before == 51


def test_one_that_cannot_be_sliced_is_refused_unrun_with_the_rows_that_fit(own):
    before = batches(own)
    refused = call(own, tokens(101, 100), "whole")
    assert_refused(refused, 413, "too_large", "max_call_bytes")
    assert batches(own) == before
    rows = int(re.search(r"at most (\d+) such rows", refused.json()["error"])[1])
    assert call(own, tokens(rows, 100), "whole").is_success
    assert call(own, tokens(2 * rows, 100), "whole").status_code == 413


def test_merged_outputs_for_each_token_keep_their_own_lengths():
    state = text_state("tag")
    state = state.replace(metadata=state.metadata.model_copy(update={"padding_mask": MASK}))
    model = pack(state, Settings())
    feeds = [model.network.tokens(texts(2, seed)) for seed in range(4)]
    plans = [model.plan(feed, {}, ()) for feed in feeds]
    assert len({plan.merge_key for plan in plans}) == 1 < len({x[MASK].shape for x in feeds})
    for outputs, feed in zip(model.run(plans, 30, None), feeds, strict=True):
        assert_same(outputs["logits"], model.network(feed)["logits"])


def test_waiting_requests_of_any_length_merge_and_get_their_own_bits(own):
    feeds = [tokens(1 + seed % 2, 3 + seed, seed) for seed in range(8)]
    before = batches(own)
    with own.hold.calls():
        first = own.pool.submit(call, own, tokens(1, 1))
        eventually(own.hold.has_a_call)
        calls = [own.pool.submit(call, own, feed) for feed in feeds]
        waiting = sum(feed["input_ids"].size for feed in feeds) * 1e-4
        eventually(lambda: metric(own.http, "sparse8_backlog_seconds") > waiting - 5e-5)
    for feed, answered in zip(feeds, calls, strict=True):
        assert_right(own, answered.result(), feed)
    assert first.result().is_success
    assert batches(own) - before == 2


def test_a_backlog_is_refused_with_the_time_that_it_needs(own):
    large, before = tokens(400, 100), batches(own)  # estimated at 4 s
    with dial(own) as rpc, own.hold.calls():
        calls = [rpc.start("ModelInfer", message_of(request_of("m", large))) for _ in range(3)]
        eventually(lambda: metric(own.http, "sparse8_backlog_seconds") > 11)
        failures = metric(own.http, "sparse8_model_failures_total")
        refused = call(own, large)
        assert metric(own.http, "sparse8_model_failures_total") == failures + 1
        assert_refused(refused, 503, "overloaded", "max_queue_seconds")
        assert (refused.headers["retry-after"], refused.json()["field"]) == (
            "12",
            "max_queue_seconds",
        )

        # A small request may still join, unless it could not end by its deadline.
        query = own.pool.submit(call, own, tokens(1, 5))
        hurried = rpc.start("ModelInfer", message_of(request_of("m", tokens(90, 100))), timeout=1.9)
        assert hurried.code() == grpc.StatusCode.UNAVAILABLE
        assert "deadline" in hurried.details()
        for each in calls:
            each.cancel()
        eventually(lambda: metric(own.http, "sparse8_backlog_seconds") < 1)
    assert query.result().is_success
    eventually(lambda: batches(own) - before == 2)  # the query, and the slice that had started


def test_a_request_like_one_that_was_too_late_is_refused_before_it_is_decoded(own):
    hurried = tokens(90, 100)
    out_of_range = hurried | {"input_ids": hurried["input_ids"] + 10**6}

    with dial(own) as rpc, own.hold.calls():

        def code(inputs, timeout):
            return rpc.start(
                "ModelInfer", message_of(request_of("m", inputs)), timeout=timeout
            ).code()

        ahead = [rpc.start("ModelInfer", message_of(request_of("m", hurried))) for _ in range(8)]
        eventually(lambda: metric(own.http, "sparse8_backlog_seconds") > 7)
        assert code(out_of_range, 3) == grpc.StatusCode.INVALID_ARGUMENT
        assert code(hurried, 3) == code(out_of_range, 3) == grpc.StatusCode.UNAVAILABLE
        assert code(out_of_range, 60) == grpc.StatusCode.INVALID_ARGUMENT
        for each in ahead:
            each.cancel()
        eventually(lambda: metric(own.http, "sparse8_backlog_seconds") < 1)


def test_texts_that_wait_too_long_for_the_tokenizer_are_refused(tmp_path):
    slow = f"""{HOLDING}
from sparse8.text import TextTasks
from sparse8_service.core.text import runner

embed, runner.usable_cores = TextTasks.embed, lambda: 1
TextTasks.embed = lambda *call, **options: hold.wait_if_wanted() or embed(*call, **options)
"""
    formats.write_file(STATE, tmp_path / "m.safetensors")
    flags = f"--model=m={tmp_path / 'm.safetensors'}", "--max-queue-seconds=1"
    with (
        new_hold() as hold,
        running_server(*flags, prefix=with_patch(slow.format(hold.prefix[-1]))) as server,
        connect(server) as http,
        ThreadPoolExecutor() as pool,
    ):
        embed = partial(http.post, "/v2/models/m/embed", json={"inputs": "w1 w2"})
        with hold.calls():
            first = pool.submit(embed)
            eventually(hold.has_a_call)
            second = pool.submit(embed)
            time.sleep(3)
        assert first.result().is_success
        assert second.result().status_code == 503
        assert "to be tokenized" in second.result().text


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """It keeps its own estimates. `endless` would run for minutes, and cannot be sliced."""
    steps = "\n".join(f"s{n + 1} = MatMul(s{n}, s{n})" for n in range(600))
    text = f"""g (float[n, 24] x) => (float[n, n] s600) {{
        q = LAYER a (x)
        k = Transpose(q)
        s0 = MatMul(q, k)
        {steps}
    }}"""
    store = tmp_path_factory.mktemp("store")
    for name, state in ("m", STATE), ("endless", state_of(text)):
        (store / "models" / name).mkdir(parents=True)
        formats.write_file(state, store / "models" / name / "1.safetensors")
    flags = "--store", store, "--grpc-port=0", "--max-queue-seconds=2", "--max-call-seconds=3600"
    with (
        new_hold() as hold,
        running_server(*flags, prefix=with_patch(HOLDING.format(hold.prefix[-1]))) as server,
        connect(server) as server.http,
        ThreadPoolExecutor(32) as server.pool,
    ):
        server.hold = hold
        yield server


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_running_call_stops_when_its_client_leaves(timed, transport):
    inputs, before = {"x": np.ones((3000, WIDTH), "f4")}, batches(timed)
    with ExitStack() as client:
        with timed.hold.calls():
            if transport == "http":
                sent = on_the_wire(
                    "POST", "/v2/models/endless/infer", **named_request(inputs, True)
                )
                address = urlsplit(timed.url)
                connection = socket.create_connection((address.hostname, address.port))
                client.enter_context(connection).sendall(sent)
            else:
                rpc = client.enter_context(dial(timed))
                running = rpc.start("ModelInfer", message_of(request_of("endless", inputs)))
                client.callback(running.cancel)
            eventually(timed.hold.has_a_call)
        time.sleep(0.3)
        assert batches(timed) == before
    eventually(lambda: batches(timed) > before, 30)


def test_no_call_waits_past_the_limit_behind_one_that_is_stuck(timed):
    with timed.hold.calls():
        stuck = timed.pool.submit(call, timed, tokens(1, 5))
        eventually(timed.hold.has_a_call)
        assert_refused(call(timed, tokens(1, 5)), 503, "overloaded", "max_queue_seconds")
    assert stuck.result().is_success


def test_one_pause_makes_no_later_call_look_long(timed):
    for _ in range(10):
        assert call(timed, tokens(1, 5)).is_success
    with timed.hold.calls():
        paused = timed.pool.submit(call, timed, tokens(1, 5))
        eventually(timed.hold.has_a_call)
        time.sleep(1)
    assert paused.result().is_success
    # At the paused call's speed, these would be refused, or each be cut into ten slices.
    before = batches(timed)
    calls = [timed.pool.submit(call, timed, tokens(10, 2)) for _ in range(8)]
    assert all(each.result().is_success for each in calls)
    assert batches(timed) - before <= len(calls)
