"""What routes take from a request."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Path, Request
from starlette.datastructures import QueryParams
from starlette.types import Scope

from sparse8.errors import shown
from sparse8.spec import PARAMETERS
from sparse8_service import example
from sparse8_service.core.keys import require_manager
from sparse8_service.core.service import Service
from sparse8_service.errors import RequestError
from sparse8_service.registry.registry import check_name, parse_version
from sparse8_service.registry.store.versions import NAME_PATTERN

MODEL = "/v2/models/{name}"
VERSION = "/v2/models/{name}/versions/{version}"
VERSION_PARAMETER = {
    "name": "version",
    "in": "path",
    "required": True,
    "schema": {"type": "string", "pattern": "^[0-9]{1,18}$"},
    "examples": {"first": {"value": "1"}},
}


@dataclass
class _Target:
    name: str
    version: int | None


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _target(
    request: Request,
    name: Annotated[
        str,
        Path(
            json_schema_extra={"pattern": f"^{NAME_PATTERN}$"},
            openapi_examples={example.NAME: {"value": example.NAME}},
        ),
    ],
) -> _Target:
    check_name(name)
    check_query(request.scope)
    return _Target(name, parse_version(request.path_params.get("version")))


def check_query(scope: Scope) -> None:
    """Refuse what belongs elsewhere. The rest may be meant for a proxy, as tritonclient's is."""
    for name in QueryParams(scope["query_string"]).keys() & {"version", *PARAMETERS}:
        place = "the path, as /versions/N" if name == "version" else "the body's parameters"
        raise RequestError(f"the query parameter {shown(name)} has no effect; put it in {place}")


async def _check_manager(request: Request) -> None:
    require_manager(request.scope["may_manage"])


def only_query(*known: str) -> Any:
    """A dependency that refuses a misspelt query parameter."""

    async def check(request: Request) -> None:
        for name in request.query_params.keys() - known:
            raise RequestError(
                f"the query parameter {shown(name)} is unknown; "
                f"this route takes {', '.join(known) or 'none'}"
            )

    return Depends(check)


Running = Annotated[Service, Depends(_service)]
Target = Annotated[_Target, Depends(_target)]
MANAGER = Depends(_check_manager)
