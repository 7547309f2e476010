"""The paths of the text routes. Each is also under a model's path, and under a version's."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from sparse8_service.http import openapi
from sparse8_service.http.access import Headers
from sparse8_service.http.dependencies import MODEL, VERSION, Running
from sparse8_service.http.text import bodies, openai, tei
from sparse8_service.http.text.exchange import TextResponse, TextRoute, choose_model
from sparse8_service.registry.registry import parse_version

_EMBEDDINGS = TextRoute("embeddings", "embed", bodies.OpenAIEmbeddingRequest, openai.embeddings)
_EMBED = TextRoute("embed", "embed", bodies.EmbedRequest, tei.embed)
_RERANK = TextRoute("rerank", "rerank", bodies.RerankRequest, tei.rerank)
_ROUTES = {
    "/v1/embeddings": _EMBEDDINGS,
    "/embeddings": _EMBEDDINGS,
    "/embed": _EMBED,
    "/rerank": _RERANK,
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/predict": TextRoute("predict", "classify", bodies.PredictRequest, tei.predict),
    "/tag": TextRoute("tag", "tag", bodies.TagRequest, tei.tag),
    "/tokenize": TextRoute("tokenize", None, bodies.TokenizeRequest, tei.tokenize),
}
_PATH = re.compile(
    rf"(?:/v2/models/([^/]+)(?:/versions/([0-9]{{1,18}}))?)?({'|'.join(_ROUTES)})",
)


def text_response(path: str, headers: Headers) -> TextResponse | None:
    """For a POST. The router would do the same, but it takes a large share of a short call."""
    if found := _PATH.fullmatch(path):
        return TextResponse(_ROUTES[found[3]], found[1], int(found[2]) if found[2] else None)
    # huggingface_hub's client posts to the bare URL, where the page posts only forms.
    if path == "/" and headers.get(b"content-type", b"").startswith(b"application/json"):
        return TextResponse(_EMBED, None, None)
    return None


class _Example(NamedTuple):
    summary: str
    request: Any
    answer: Any


_QUESTION, _PASSAGES = "Where is Lisbon?", ["Cats sleep a lot.", "Lisbon is in Portugal."]
_COHERE = _Example(
    "Rerank, as Cohere and Jina do",
    {"query": _QUESTION, "documents": _PASSAGES, "top_n": 1},
    {"results": [{"index": 1, "relevance_score": 0.99}]},
)
_EXAMPLES = {
    "/v1/embeddings": _Example(
        "Embed, as OpenAI does",
        {"input": _PASSAGES},
        {"object": "list", "data": [{"object": "embedding", "index": 0, "embedding": [0.6, 0.8]}]},
    ),
    "/embed": _Example("Embed, as TEI does", {"inputs": _PASSAGES}, [[0.6, 0.8], [1.0, 0.0]]),
    "/rerank": _Example(
        "Rerank, as TEI does",
        {"query": _QUESTION, "texts": _PASSAGES},
        [{"index": 1, "score": 0.99}, {"index": 0, "score": 0.01}],
    ),
    "/v1/rerank": _COHERE,
    "/v2/rerank": _COHERE,
    "/predict": _Example(
        "Classify, as TEI does",
        {"inputs": "A fine film."},
        [{"label": "POSITIVE", "score": 0.99}, {"label": "NEGATIVE", "score": 0.01}],
    ),
    "/tag": _Example(
        "Find entities",
        {"inputs": _QUESTION},
        [[{"label": "LOC", "score": 0.99, "start": 9, "end": 15, "text": "Lisbon"}]],
    ),
    "/tokenize": _Example(
        "Tokenize, as TEI does",
        {"inputs": "Lisbon", "add_special_tokens": False},
        [[{"id": 11929, "text": "Lisbon", "special": False, "start": 0, "stop": 6}]],
    ),
}
_UNDER_A_MODEL = f"It is also under `{MODEL}` and `{VERSION}`."
router = APIRouter(tags=["text"])


def add_schemas(app: FastAPI) -> None:
    """The routes read their bodies themselves, so FastAPI does not know these."""
    schemas = app.openapi()["components"]["schemas"]
    schemas |= {route.body.__name__: route.body.model_json_schema() for route in _ROUTES.values()}


def _errors(path: str) -> dict[int | str, dict[str, Any]]:
    described = openapi.errors(400, 401, 403, 404, 413, 500, 503)
    if path in ("/v1/embeddings", "/v1/models"):
        for each in described.values():
            schema = {"type": "object", "properties": {"error": {"type": "object"}}}
            each["content"] = {"application/json": {"schema": schema}}
    return described


def _endpoint(route: TextRoute) -> Callable[..., Any]:
    async def answer(request: Request) -> Response:
        where = request.path_params
        return TextResponse(route, where.get("name"), parse_version(where.get("version")))

    return answer


def _describe(path: str, route: TextRoute, example: _Example) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{route.body.__name__}"}
    request = {"application/json": {"schema": schema, "example": example.request}}
    return {
        "summary": example.summary,
        "description": f"{inspect.getdoc(route.handle)} {_UNDER_A_MODEL}",
        "responses": {
            200: {"content": {"application/json": {"example": example.answer}}},
            **_errors(path),
        },
        "openapi_extra": {"requestBody": {"required": True, "content": request}},
    }


for _path, _route in _ROUTES.items():
    for _prefix in ("", MODEL, VERSION):
        _example = None if _prefix else _EXAMPLES.get(_path)
        _options = _describe(_path, _route, _example) if _example else {"include_in_schema": False}
        router.post(_prefix + _path, name=_route.name, **_options)(_endpoint(_route))


@router.get(VERSION + "/v1/models", include_in_schema=False)
@router.get(MODEL + "/v1/models", include_in_schema=False)
@router.get(
    "/v1/models", summary="List text models, as OpenAI does", responses=_errors("/v1/models")
)
async def text_models(service: Running, request: Request) -> Response:
    models = await service.text_models.models()
    if name := request.path_params.get("name"):
        await service.signature(name, parse_version(request.path_params.get("version")))
        models = [(entry, task) for entry, task in models if entry.name == name]
    return JSONResponse(openai.model_list(models))


@router.get(VERSION + "/info", include_in_schema=False)
@router.get(MODEL + "/info", include_in_schema=False)
@router.get("/info", summary="Describe a text model, as TEI does", responses=_errors("/info"))
async def info(service: Running, request: Request, model: str | None = None) -> Response:
    where = request.path_params
    name = await choose_model(service, None, where.get("name"), model)
    resident = await service.load(name, parse_version(where.get("version")))
    return JSONResponse(tei.info(resident, service.settings))


@router.get(VERSION + "/health", include_in_schema=False)
@router.get(MODEL + "/health", include_in_schema=False)
@router.get("/health", summary="Readiness, as TEI gives it", openapi_extra={"security": [{}]})
async def health(service: Running, request: Request) -> Response:
    if where := request.path_params:
        await service.load(where["name"], parse_version(where.get("version")))
    return JSONResponse({"ready": True})
