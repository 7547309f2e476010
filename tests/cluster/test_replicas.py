"""The same promises, kept behind nginx and on Ray Serve, over a real S3 server."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sparse8_client import Client, ClientError, ServerError, TransportError
from tests.cluster.clusters import API_KEY, INFER_KEY, Nginx, Ray
from tests.deployed import Job, NetworkJob, answers, wait_for

pytestmark = pytest.mark.timeout(600)
CALLERS = 4


@pytest.fixture(scope="module", params=[Nginx, Ray], ids=["nginx", "ray"])
def cluster(request, s3):
    with closing(request.param()) as cluster:
        cluster.start()
        wait_for_both(cluster)
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.url, API_KEY) as client:
        yield client


def metric(cluster, name, **labels):
    """The value on whichever replica answers."""
    page = httpx.get(
        f"{cluster.url}/metrics", headers={"Authorization": f"Bearer {INFER_KEY}"}, timeout=120
    )
    families = text_string_to_metric_families(page.raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and s.labels == labels)


def check_on_both(cluster, client, job, version="1"):
    """Check a version that has had no request yet, until each replica has given some answers."""
    sent = 0

    def shared():
        nonlocal sent
        for _ in range(10):
            job.check(client)
            sent += len(job.BATCHES)
        share = metric(cluster, "sparse8_model_requests_total", model=job.name, version=version)
        return 0 < share < sent

    wait_for(shared)


def wait_for_both(cluster):
    def both_serve():
        job = Job(f"probe-{uuid.uuid4().hex}")
        with suppress(ClientError, httpx.HTTPError), Client(cluster.url, API_KEY) as client:
            job.upload(client)
            check_on_both(cluster, client, job)
            return True

    wait_for(both_serve)


def replace(cluster, replica):
    replica.kill()
    replica.wait(60)
    cluster.heal()
    wait_for_both(cluster)


@contextmanager
def under_load(cluster, job):
    """Callers check `job` until the block ends. A wrong answer fails the test."""
    load = SimpleNamespace(answered=threading.Event(), failed=[])
    done = threading.Event()

    def call():
        while not done.wait(0.01):
            try:
                job.check(client)
                load.answered.set()
            except ClientError as error:
                load.failed.append(error)

    with Client(cluster.url, API_KEY, retries=0) as client, ThreadPoolExecutor() as pool:
        callers = [pool.submit(call) for _ in range(CALLERS)]
        try:
            wait_for(lambda: load.answered.is_set() or any(each.done() for each in callers))
            yield load
        finally:
            done.set()
    for caller in callers:
        caller.result()


def test_every_replica_serves_an_upload_at_once(cluster, client):
    for seed in range(3):
        job = Job("swapped", seed)
        check_on_both(cluster, client, job, job.upload(client)["version"])


def test_every_replica_serves_a_network(cluster, client):
    job = NetworkJob("network")
    job.upload(client)
    check_on_both(cluster, client, job)


def test_every_replica_forgets_a_deleted_model_at_once(cluster, client):
    job = Job("deleted")
    job.upload(client)
    check_on_both(cluster, client, job)
    client.delete(job.name)
    for _ in range(20):
        with pytest.raises(ServerError) as refusal:
            job.check(client)
        assert refusal.value.status == 404


def test_a_large_upload_passes_the_proxy(cluster, client):
    job = Job("large", shape=(8192, 4096))
    job.upload(client)
    job.check(client)


def test_keys_are_asked_for(cluster):
    for key, status in ((None, 401), (INFER_KEY, 403)):
        with Client(cluster.url, key) as client, pytest.raises(ServerError) as refusal:
            Job("refused").upload(client)
        assert refusal.value.status == status


def test_replicas_killed_under_load_lose_no_model_and_give_no_wrong_answer(cluster, client):
    busy, idle = Job("busy", 1), Job("idle", 2)
    busy.upload(client)
    idle.upload(client)
    first, second = cluster.replicas()
    with under_load(cluster, busy) as load:
        replace(cluster, first)
        replace(cluster, second)
    if cluster.retries_requests:
        # Only an answer that had already begun cannot be retried: one a caller, at each kill.
        assert all(isinstance(error, TransportError) for error in load.failed), load.failed
        assert len(load.failed) <= 2 * CALLERS
    # Both replicas are new, and neither has seen an upload of these.
    busy.check(client)
    check_on_both(cluster, client, idle)


def test_loaded_models_keep_serving_while_s3_is_stopped(cluster, client, s3):
    loaded, later = Job("loaded", 1), Job("later", 2)
    loaded.upload(client)
    check_on_both(cluster, client, loaded)
    s3.stop()
    try:
        with under_load(cluster, loaded) as load:
            wait_for(lambda: metric(cluster, "sparse8_store_staleness_seconds") > 3)
        assert not load.failed
        assert answers(f"{cluster.url}/v2/health/ready")
        with pytest.raises(ServerError) as refusal:
            later.upload(client)
        assert refusal.value.status == 503
    finally:
        s3.start()
    wait_for_both(cluster)
    later.upload(client)
    later.check(client)
