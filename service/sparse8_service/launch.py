"""Starts the server, as one process or as several workers. `ray_app` is the other way to start."""

import asyncio
import json
import logging
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from uvicorn.server import HANDLED_SIGNALS

from sparse8.errors import ParameterError, option, shown
from sparse8_service import example
from sparse8_service.process import ports
from sparse8_service.process.logs import log, log_to_stderr
from sparse8_service.process.memory_limit import fit_to_memory, memory_limit
from sparse8_service.process.settings import Settings
from sparse8_service.workers.supervisor import Supervisor


def launch(settings: Settings) -> None:
    log_to_stderr(settings.log_level)
    if settings.workers > 1 and os.name != "posix":
        raise ParameterError(f"{option('workers')} is {settings.workers}; on Windows it must be 1")
    for model in settings.model:  # now, and not after the kernels have compiled
        if not Path(model.partition("=")[2]).expanduser().is_file():
            raise ParameterError(f"{option('model')} is {shown(model)}; there is no such file")
    # uvicorn finishes the work in flight, then raises the signal again.
    for stop in HANDLED_SIGNALS:
        signal.signal(stop, lambda *_: sys.exit(0))
    with ExitStack() as held:
        listener = held.enter_context(ports.bind(settings.host, settings.port, "port"))
        host, port = listener.getsockname()[:2]
        settings = fit_to_memory(settings, memory_limit()).model_copy(update={"host": host})
        if settings.grpc_port is not None:
            reserved = held.enter_context(ports.bind(host, settings.grpc_port, "grpc_port"))
            settings = settings.model_copy(update={"grpc_port": reserved.getsockname()[1]})
            # gRPC binds a socket of its own, which only Linux allows beside this one.
            if sys.platform != "linux":
                reserved.close()

        async def announce() -> None:
            _announce(f"http://{ports.address(host, port)}", settings)

        if settings.workers > 1:
            asyncio.run(Supervisor(settings, listener).run(announce))
        else:
            from sparse8_service.server import Server  # a supervisor has no use for the kernels

            Server(settings, announce).run([listener])


def _announce(url: str, settings: Settings) -> None:
    grpc = {"grpc": ports.address(settings.host, settings.grpc_port)} if settings.grpc_port else {}
    log(logging.INFO, "ready", url=url, **grpc)
    if settings.example:
        print(_invitation(url, settings), flush=True)


def _invitation(url: str, settings: Settings) -> str:
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key or settings.infer_key else ""
    return (
        f"\nsparse8 is ready. {url} shows its models, and {url}/docs its API. Try:\n\n"
        f"curl {url}/v2/models/{example.NAME}/infer{key} -d '{json.dumps(example.REQUEST)}'\n"
    )
