"""Keys, limits, deadlines and draining, on a server whose calls a test can hold."""

import queue
import socket
import subprocess

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.layers import random_state
from tests.servers import COMMAND, clean_environment, eventually, running_server
from tests.service.calls import connect, metric, post, upload
from tests.service.core.holding import new_hold
from tests.service.grpc.calls import dial, message_of, outputs_of, refusal_of, request_of

KEY, INFER_KEY = "key-that-manages", "key-that-infers"
LIMITS = "--max-body-bytes=2MB", "--max-queue-bytes=5MB", "--max-infer-json-bytes=100KB"
#: Too long for the event loop, so that a hold stops only its thread.
LONG = np.ones((1500, 256), np.float32)


@pytest.fixture(scope="module")
def hold():
    with new_hold() as held:
        yield held


@pytest.fixture(scope="module")
def guarded(hold):
    flags = "--grpc-port=0", f"--api-key={KEY}", f"--infer-key={INFER_KEY}", *LIMITS
    with running_server(*flags, prefix=hold.prefix) as server:
        with connect(server, KEY) as http:
            layers = random_state(2048, 256, sparsity=0), random_state(8, 2048, sparsity=0)
            upload(http, "m", *layers).raise_for_status()
        yield server
        assert "key-that" not in server.output()


@pytest.fixture
def http(guarded):
    with connect(guarded, KEY) as client:
        yield client


@pytest.fixture
def rpc(guarded):
    with dial(guarded, INFER_KEY) as connection:
        yield connection


def is_idle(http):
    return metric(http, "sparse8_queue_bytes") == 0


@pytest.mark.parametrize("key", [None, KEY[:-1]])
def test_every_call_but_the_probes_needs_a_key(guarded, key):
    with dial(guarded, key) as rpc, connect(guarded, key) as http:
        expected = "UNAUTHENTICATED", "unauthorized", http.get("/v2").json()["error"]
        for method in (
            *("ServerMetadata", "ModelReady", "ModelMetadata", "ModelInfer"),
            *("ModelConfig", "ModelStatistics", "RepositoryIndex"),
        ):
            assert refusal_of(getattr(rpc, method)) == expected
        assert refusal_of(list, rpc.stream([request_of("m", LONG[:1])])) == expected
        assert rpc.ServerLive().live
        assert rpc.ServerReady().ready
        assert health_pb2_grpc.HealthStub(rpc.channel).Check(health_pb2.HealthCheckRequest()).status


def test_a_message_past_a_limit_is_refused_and_leaves_nothing_claimed(rpc, http):
    status, code, message = refusal_of(rpc.infer, "m", np.ones((3000, 256), np.float32))
    assert (status, code) == ("RESOURCE_EXHAUSTED", "too_large")
    assert message.endswith("max_body_bytes allows at most 2000000")
    assert "max_infer_json_bytes" in refusal_of(rpc.infer, "m", LONG[:200], typed=True)[2]
    # gRPC itself refuses one that is far past the limit, even if it is small on the way.
    vast = {"method": "ModelInfer", "message": bytes(80 * 2**20)}
    found = refusal_of(rpc.send, **vast, compression=grpc.Compression.Gzip)
    assert found[0] == "RESOURCE_EXHAUSTED"
    eventually(lambda: is_idle(http))


def test_both_transports_share_one_queue(rpc, http, hold):
    with hold.calls():
        first = rpc.start("ModelInfer", message_of(request_of("m", LONG)))
        eventually(hold.has_a_call)
        assert refusal_of(rpc.infer, "m", LONG)[:2] == ("UNAVAILABLE", "overloaded")
        assert post(http, "m", LONG, binary=True).status_code == 503
    assert outputs_of(first.result())["output"].shape == (1500, 8)


@pytest.mark.parametrize("how", ["deadline", "cancel", "close"])
def test_a_client_that_goes_away_leaves_nothing_claimed(guarded, http, hold, how):
    before = metric(http, "sparse8_errors_total", code="abandoned", model="m")
    with hold.calls(), dial(guarded, KEY) as rpc:
        seconds = 2 if how == "deadline" else 120
        call = rpc.start("ModelInfer", message_of(request_of("m", LONG)), seconds)
        eventually(hold.has_a_call)
        assert not is_idle(http)
        if how == "deadline":
            assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        else:
            (call.cancel if how == "cancel" else rpc.channel.close)()
        eventually(lambda: is_idle(http))
    assert metric(http, "sparse8_errors_total", code="abandoned", model="m") == before + 1


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        flag = f"--grpc-port={taken.getsockname()[1]}"
        command = [*COMMAND, "--port=0", f"--store={tmp_path}", "--workers=2", flag]
        ended = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert ended.returncode == 1
    assert (
        ended.stderr.startswith("error: cannot listen") and flag.replace("=", " ") in ended.stderr
    )


def test_sigterm_finishes_calls_and_ends_idle_streams(guarded, rpc, hold):
    """It ends the module's server, so it comes last."""
    requests = queue.Queue()
    requests.put(request_of("m", LONG[:1]))
    stream = rpc.stream(iter(requests.get, None))
    next(stream)
    watch = health_pb2_grpc.HealthStub(rpc.channel).Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    with hold.calls():
        call = rpc.start("ModelInfer", message_of(request_of("m", LONG)))
        eventually(hold.has_a_call)
        guarded.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert stream.code() == watch.code() == grpc.StatusCode.UNAVAILABLE
        assert refusal_of(rpc.ServerReady)[0] == "UNAVAILABLE"
        assert guarded.process.poll() is None
    requests.put(None)
    assert outputs_of(call.result())["output"].shape == (1500, 8)
    assert guarded.process.wait(30) == 0
    assert "Traceback" not in guarded.output()
