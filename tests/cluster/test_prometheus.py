from contextlib import closing

import httpx

from tests.cluster.clusters import INFER_KEY, REPLICAS, Nginx, adapted
from tests.deployed import answers, wait_for

PROMETHEUS = "http://127.0.0.1:9090"


def scraped():
    query = {"query": "sparse8_store_staleness_seconds"}
    series = httpx.get(f"{PROMETHEUS}/api/v1/query", params=query, timeout=120).json()
    return {each["metric"]["instance"] for each in series["data"]["result"]}


def test_prometheus_scrapes_each_replica(s3):
    with closing(Nginx()) as cluster:
        cluster.start()
        key = cluster.directory / "infer-key"
        key.write_text(INFER_KEY)
        config = adapted("prometheus.yaml", REPLICAS | {"/run/secrets/infer-key": str(key)})
        (cluster.directory / "prometheus.yml").write_text(config)
        prometheus = cluster.spawn("prometheus")
        wait_for(lambda: answers(f"{PROMETHEUS}/-/ready"), prometheus)
        wait_for(lambda: scraped() == set(REPLICAS.values()), prometheus)
