"""Every call but inference. The core's results have the fields of these responses, and more."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError

from sparse8_service.core.service import Service
from sparse8_service.errors import DamagedModelError, UnknownModelError
from sparse8_service.grpc import wire
from sparse8_service.grpc.messages import message_class
from sparse8_service.registry.registry import parse_version

Fields = dict[str, Any]


async def _live(service: Service, request: Any) -> Fields:
    return {"live": True}


async def _ready(service: Service, request: Any) -> Fields:
    return {"ready": True}


async def _server_metadata(service: Service, request: Any) -> Fields:
    return service.server_metadata().model_dump()


async def _model_ready(service: Service, request: Any) -> Fields:
    try:
        await service.load(request.name, _version(request))
    except (UnknownModelError, DamagedModelError):
        return {"ready": False}  # clients turn HTTP's refusal into this, but raise gRPC's
    return {"ready": True}


async def _metadata(service: Service, request: Any) -> Fields:
    return (await service.metadata(request.name, _version(request))).model_dump(
        exclude={"layers", "card"}
    )


async def _config(service: Service, request: Any) -> Fields:
    return {"config": (await service.config(request.name, _version(request))).model_dump()}


async def _statistics(service: Service, request: Any) -> Fields:
    return (await service.statistics(request.name or None, _version(request))).model_dump()


async def _index(service: Service, request: Any) -> Fields:
    return {"models": [entry.model_dump() for entry in await service.index(request.ready)]}


def _version(request: Any) -> int | None:
    return parse_version(request.version or None)


class Query(NamedTuple):
    method: str
    #: The name of the same route over HTTP, for the metrics.
    route: str
    answer: Callable[[Service, Any], Awaitable[Fields]]
    needs_key: bool = True

    def parse(self, message: bytes) -> Any:
        try:
            return message_class(f"{self.method}Request").FromString(message)
        except DecodeError:
            raise wire.malformed() from None

    def encode(self, fields: Fields) -> bytes:
        response = message_class(f"{self.method}Response")()
        return bytes(ParseDict(fields, response, ignore_unknown_fields=True).SerializeToString())


QUERIES = (
    Query("ServerLive", "live", _live, needs_key=False),
    Query("ServerReady", "ready", _ready, needs_key=False),
    Query("ServerMetadata", "server_metadata", _server_metadata),
    Query("ModelReady", "model_ready", _model_ready),
    Query("ModelMetadata", "metadata", _metadata),
    Query("ModelConfig", "config", _config),
    Query("ModelStatistics", "statistics", _statistics),
    Query("RepositoryIndex", "repository_index", _index),
)
