"""The routes under /v2/models/{name}."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request, Response

from sparse8 import formats
from sparse8.errors import ParameterError
from sparse8.spec import values
from sparse8_service.core.budget import Claim
from sparse8_service.http import openapi, schemas
from sparse8_service.http.body import read_body
from sparse8_service.http.dependencies import (
    MANAGER,
    MODEL,
    VERSION,
    VERSION_PARAMETER,
    Running,
    Target,
    only_query,
)
from sparse8_service.http.exchange import Exchange
from sparse8_service.http.sending import Download
from sparse8_service.registry.residency import Resident

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
router = APIRouter(tags=["models"], responses=openapi.errors(400, 401, 403, 404, 413, 500, 503))


def _route(
    method: str, suffix: str = "", document: dict[str, Any] | None = None, **options: Any
) -> Callable[[Endpoint], Endpoint]:
    """Serve a route both for a model's highest version and for a given one."""

    def register(endpoint: Endpoint) -> Endpoint:
        versioned = {"parameters": [VERSION_PARAMETER], **(document or {})}
        for path, extra in ((MODEL, document), (VERSION, versioned)):
            router.add_api_route(
                path + suffix,
                endpoint,
                methods=[method],
                openapi_extra=extra,
                response_model_exclude_none=True,
                **options,
            )
        return endpoint

    return register


def _format(allowed: tuple[str, ...]) -> Any:
    return Query(json_schema_extra={"enum": list(allowed)})


@router.put(
    MODEL,
    status_code=201,
    responses={200: {"model": schemas.Uploaded, "description": "Equal to the latest version"}},
    response_model_exclude_none=True,
    dependencies=[MANAGER, only_query("format", "layer")],
    openapi_extra=openapi.UPLOAD,
)
async def upload(
    service: Running,
    target: Target,
    request: Request,
    response: Response,
    format: Annotated[str, _format(formats.READABLE)] = "json",
    layer: Annotated[list[str], Query(description="In order: NAME, or NAME:relu.")] = [],  # noqa: B006
) -> schemas.Uploaded:
    """Store a new version. Once this is answered, it is durable and every replica serves it."""
    values.choice(format, "format", formats.READABLE, ParameterError)
    headers = dict(request.scope["headers"])
    limits = ["max_json_bytes"] if format == "json" else []
    with Claim(service.uploads) as claim:
        body = await read_body(headers, request.receive, claim, service.settings, limits)
        body = await service.convert(body, format, layer or None)
        published, layers = await service.registry.publish(target.name, body)
        del body
    if not published.only_ever:
        await service.registry.settle()
    response.status_code = 201 if published.created else 200
    return schemas.Uploaded(name=target.name, version=str(published.version), layers=layers)


@_route("POST", "/infer", openapi.INFERENCE, response_class=Response)
async def infer(service: Running, target: Target, request: Request) -> Response:
    """Run the model on one tensor, in JSON or with Triton's binary tensor extension."""
    return Exchange(service, target.name, target.version, dict(request.scope["headers"]))


@_route("GET")
async def metadata(service: Running, target: Target) -> schemas.ModelMetadata:
    """The datatypes are those that need no parameters; a request may use others."""
    resident = await service.registry.get(target.name, target.version)
    x, y = _tensors(resident)
    return schemas.ModelMetadata(
        name=target.name,
        version=str(resident.version),
        versions=[str(version) for version in await service.registry.leases.live(target.name)],
        inputs=[x],
        outputs=[y],
        layers=resident.layers,
    )


@_route("GET", "/ready")
async def model_ready(service: Running, target: Target) -> schemas.ModelReady:
    """Loads the model if it is not in memory."""
    await service.registry.get(target.name, target.version)
    return schemas.ModelReady(name=target.name)


@_route("GET", "/config")
async def config(service: Running, target: Target) -> schemas.ModelConfig:
    x, y = (
        schemas.TensorConfig(name=each.name, data_type=f"TYPE_{each.datatype}", dims=each.shape)
        for each in _tensors(await service.registry.get(target.name, target.version))
    )
    return schemas.ModelConfig(name=target.name, input=[x], output=[y])


@_route(
    "GET",
    "/weights",
    openapi.WEIGHTS,
    response_class=Response,
    dependencies=[MANAGER, only_query("format")],
)
async def weights(
    service: Running, target: Target, format: Annotated[str, _format(formats.WRITABLE)] = "json"
) -> Response:
    """Download the model as a file that can be uploaded again."""
    values.choice(format, "format", formats.WRITABLE, ParameterError)
    return Download(service, target.name, target.version, format)


@_route("DELETE", status_code=204, dependencies=[MANAGER, only_query()])
async def delete(service: Running, target: Target) -> None:
    """Delete one version, or all. Once this is answered, no replica serves it."""
    await service.registry.delete(target.name, target.version)
    await service.registry.settle()


def _tensors(resident: Resident) -> tuple[schemas.TensorMetadata, schemas.TensorMetadata]:
    first, last = resident.layers[0], resident.layers[-1]
    x = "UINT8" if first.input_scale else "FP32"
    y = "UINT8" if first.input_scale and last.output_scale else "FP32"
    return (
        schemas.TensorMetadata(name="input", datatype=x, shape=[-1, first.in_features]),
        schemas.TensorMetadata(name="output", datatype=y, shape=[-1, last.out_features]),
    )
