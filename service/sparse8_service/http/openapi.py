"""/docs, and the parts of the OpenAPI document that FastAPI cannot infer.

Routes read their bodies themselves: the protocol's clients send no `Content-Type`, and a key must
be checked first. So the bodies' schemas are declared here.
"""

from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from pydantic import TypeAdapter

from sparse8.spec import LayerState
from sparse8_service import example
from sparse8_service.http import schemas
from sparse8_service.http.protocol.messages import InferenceRequest, InferenceResponse
from sparse8_service.registry.store.versions import NAME_PATTERN

DOCS_ASSETS = "/docs/assets"
router = APIRouter(include_in_schema=False)
_REFERENCE = "#/components/schemas/{model}"
_BODIES = InferenceRequest, InferenceResponse, LayerState, schemas.Chain, schemas.IndexRequest
_MEANINGS = {
    400: "Bad input",
    401: "The key is absent or wrong",
    403: "The key does not allow this, or the request came from a foreign web page",
    404: "No such model or version",
    409: "The new version would break the callers of the live one",
    413: "Past one of the server's limits",
    500: "The stored version is damaged",
    503: "The server is overloaded, or cannot reach or write its store",
}
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def _json(*bodies: type, **more: Any) -> dict[str, Any]:
    choices = [{"$ref": _REFERENCE.format(model=body.__name__)} for body in bodies]
    return {
        "application/json": {"schema": {"anyOf": choices} if choices[1:] else choices[0], **more}
    }


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {
        status: {"description": _MEANINGS[status], "content": _json(schemas.Error)}
        for status in statuses
    }


UPLOAD = {
    "requestBody": {
        "required": True,
        "description": "A JSON state or chain of states, or a file in the given `format`.",
        "content": _json(LayerState, schemas.Chain, example=example.STATE) | _BINARY,
    }
}
WEIGHTS = {"responses": {"200": {"content": _json(LayerState, schemas.Chain) | _BINARY}}}
INFERENCE = {
    "requestBody": {
        "required": True,
        "description": "The example runs on the layer that the upload's example stores. A binary "
        "body is this JSON without `data`, then the tensors' little-endian bytes; the header "
        "`Inference-Header-Content-Length` gives the JSON's length.",
        "content": _json(InferenceRequest, example=example.REQUEST) | _BINARY,
    },
    "responses": {"200": {"content": _json(InferenceResponse) | _BINARY}},
}
PROMOTION = {
    "parameters": [
        {
            "name": "to",
            "in": "query",
            "required": True,
            "schema": {"type": "string", "pattern": f"^{NAME_PATTERN}$"},
            "examples": {example.NAME: {"value": example.NAME}},
        }
    ]
}
INDEX = {"requestBody": {"content": _json(schemas.IndexRequest, example={"ready": True})}}


@router.get("/docs")
async def docs(request: Request) -> Response:
    """Unless the prefix is known, its links are relative, so that they work under any."""
    root = request.scope.get("root_path") or "."
    return get_swagger_ui_html(
        openapi_url=f"{root}/openapi.json",
        title="sparse8 API",
        swagger_js_url=f"{root}{DOCS_ASSETS}/swagger-ui-bundle.js",
        swagger_css_url=f"{root}{DOCS_ASSETS}/swagger-ui.css",
        swagger_favicon_url=f"{root}{DOCS_ASSETS}/favicon.png",
    )


def complete(app: FastAPI, root_path: str) -> None:
    """Add the bodies' schemas and the key to the app's document."""
    document = app.openapi()
    _, definitions = TypeAdapter.json_schemas(
        [(body, "validation", TypeAdapter(body)) for body in (*_BODIES, schemas.Error)],
        ref_template=_REFERENCE,
    )
    components = document["components"]
    components["schemas"].update(definitions["$defs"])
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["servers"] = [{"url": root_path or "."}]
    document["security"] = [{"key": []}, {}]
    # FastAPI assumes its own 422, which this API never sends.
    del components["schemas"]["HTTPValidationError"], components["schemas"]["ValidationError"]
    for path in document["paths"].values():
        for operation in path.values():
            operation["responses"].pop("422", None)
