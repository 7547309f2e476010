"""The same app as a Ray Serve deployment: `serve run docker/ray-serve.yaml`."""

import math

import ray
from fastapi import FastAPI
from ray import serve

from sparse8_service.process.logs import log_to_stderr
from sparse8_service.process.memory_limit import fit_to_memory, memory_limit
from sparse8_service.process.settings import SHUTDOWN_SECONDS, Settings


def _build_app() -> FastAPI:
    """Runs in each replica: the app holds threads and compiled code, which Ray cannot pickle."""
    from sparse8.runtime import usable_cores  # chooses the CPU path of this node
    from sparse8_service.http.app import create_app

    # Ray's proxy may be open to anyone, so a replica needs a key or SPARSE8_NO_AUTH.
    settings = Settings(host="0.0.0.0")
    if "store" not in settings.model_fields_set:
        raise ValueError(
            "SPARSE8_STORE is not set on this Ray node; "
            "it must name a store that every node shares, such as s3://bucket"
        )
    log_to_stderr(settings.log_level)
    cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
    # The replicas on a node share its memory as they share its cores.
    settings = fit_to_memory(settings, memory_limit() * min(1, cpus / usable_cores()))
    return create_app(settings.model_copy(update={"threads": settings.threads or math.ceil(cpus)}))


_deployment = serve.deployment(name="Replica", graceful_shutdown_timeout_s=SHUTDOWN_SECONDS)
app = _deployment(serve.ingress(_build_app)()).bind()
