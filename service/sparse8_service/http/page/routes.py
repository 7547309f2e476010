"""Renders the page. It has no script, and loads nothing from anywhere."""

import asyncio
import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from sparse8.errors import Sparse8Error, shown
from sparse8_service.core.management.previews import Preview
from sparse8_service.core.monitoring.counters import ModelCounters, Report
from sparse8_service.core.service import Service
from sparse8_service.errors import UnknownModelError
from sparse8_service.http.body import read_body
from sparse8_service.http.dependencies import Running
from sparse8_service.http.page import sign_in
from sparse8_service.http.page.curl_example import curl_command
from sparse8_service.http.page.density_png import picture
from sparse8_service.http.statuses import error_response
from sparse8_service.registry.summaries import StoredVersion

router = APIRouter(include_in_schema=False)
#: Drawing a model means reading its file.
MODELS_A_PAGE = 20
_FORM_BYTES = 8192
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _printable(text: str) -> str:
    """Escapes what would be invisible, or would turn the text around it backwards."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters |= {"duration": _duration, "picture": picture, "printable": _printable}
_templates.globals["inf"] = math.inf


@dataclass
class _Section:
    versions: list[StoredVersion]
    #: The version that is drawn.
    shown: StoredVersion
    preview: Preview | None = None
    command: str = ""
    problem: str = ""


@router.get("/")
async def page(service: Running, request: Request) -> Response:
    if not sign_in.may_look(request, service.settings):
        return await _sign_in_form(wrong=False)
    query = request.query_params
    try:
        report = await service.metrics.report()
        entries = await service.entries(report=report)
        models = {name: list(each) for name, each in groupby(entries, lambda entry: entry.name)}
        if "model" in query:
            chosen, following = [_named(models, query["model"], query.get("version"))], None
        else:
            names = [name for name in models if name >= query.get("from", "")]
            chosen = [models[name][-1] for name in names[:MODELS_A_PAGE]]
            following = next(iter(names[MODELS_A_PAGE:]), None)
    except Sparse8Error as error:
        return await _render("problem.html", error_response(error).status_code, problem=str(error))
    return await _render(
        "models.html",
        200,
        about=service.server_metadata(),
        models=models,
        sections=[await _section(service, request, models[each.name], each) for each in chosen],
        following=following,
        report=report,
        usage=lambda entry: _usage(report, entry),
    )


@router.post("/", name="sign_in")
async def submit_form(service: Running, request: Request) -> Response:
    headers = dict(request.scope["headers"])
    length = headers.get(b"content-length")
    if length is None or int(length) > _FORM_BYTES or b"content-encoding" in headers:
        return await _sign_in_form(wrong=True)
    claim = request.scope["context"].claim
    body = await read_body(headers, request.receive, claim, service.settings, ())
    key = parse_qs(body.decode("latin-1")).get("key", [""])[0].strip()
    headers[b"authorization"] = b"Bearer " + key.encode()
    if not sign_in.is_allowed(headers, service.settings):
        return await _sign_in_form(wrong=True)
    response = RedirectResponse(f"./?{request.url.query}".removesuffix("?"), 303)
    token, secure = sign_in.token_of(key), _scheme(request) == "https"
    response.set_cookie(sign_in.COOKIE, token, secure=secure, httponly=True, samesite="lax")
    return response


async def _sign_in_form(wrong: bool) -> Response:
    response = await _render("sign_in.html", 401, wrong=wrong)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _named(models: dict[str, list[StoredVersion]], name: str, version: str | None) -> StoredVersion:
    for entry in reversed(models.get(name, ())):
        if version in (None, entry.version):
            return entry
    which = "no model" if version is None else f"no version {shown(version)} of a model"
    raise UnknownModelError(f"there is {which} named {shown(name)}")


async def _section(
    service: Service, request: Request, versions: list[StoredVersion], entry: StoredVersion
) -> _Section:
    try:
        preview = await service.previews.of(entry.name, int(entry.version))
    except Sparse8Error as error:
        return _Section(versions, entry, problem=str(error))
    root = f"{_scheme(request)}://{request.url.netloc}{request.scope.get('root_path', '')}"
    version = "" if entry.default else f"/versions/{entry.version}"
    url = f"{root}/v2/models/{entry.name}{version}/infer"
    needs_key = bool(service.settings.api_key or service.settings.infer_key)
    command = curl_command(url, preview.signature.inputs, needs_key)
    return _Section(versions, entry, preview, command)


def _scheme(request: Request) -> str:
    return "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme


def _usage(report: Report, entry: StoredVersion) -> tuple[int, ModelCounters]:
    """A version's bytes in memory, and its counts."""
    key = entry.name, int(entry.version)
    return report.model_bytes[key], report.counts.versions.get(key) or ModelCounters()


async def _render(template: str, status: int, **values: Any) -> Response:
    """In a thread: a few networks make thousands of pictures, and inference must not wait."""
    text = await asyncio.to_thread(lambda: _templates.get_template(template).render(values))
    return HTMLResponse(text, status, _HEADERS)
