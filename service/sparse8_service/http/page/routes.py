"""The page, and its forms: to sign in, to sign out and to try a text."""

from dataclasses import dataclass
from itertools import groupby
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from sparse8.errors import Sparse8Error, shown
from sparse8_service.core.management.previews import Preview
from sparse8_service.core.monitoring.counters import ModelCounters, Report
from sparse8_service.core.service import Service
from sparse8_service.errors import UnknownModelError
from sparse8_service.http.body import read_body
from sparse8_service.http.dependencies import Running
from sparse8_service.http.page import sign_in
from sparse8_service.http.page.curl_example import tensor_command, text_command
from sparse8_service.http.page.rendering import render
from sparse8_service.http.page.try_text import FIELDS, Attempt
from sparse8_service.http.statuses import status_of
from sparse8_service.registry.example_inputs import candidate_shapes
from sparse8_service.registry.registry import parse_version
from sparse8_service.registry.summaries import StoredVersion

router = APIRouter(include_in_schema=False)
#: Drawing a model means reading its file.
MODELS_A_PAGE = 20
_SIGN_IN_BYTES, _TEXT_FORM_BYTES = 2**13, 2**20


@dataclass
class _Section:
    versions: list[StoredVersion]
    #: The version that is drawn.
    shown: StoredVersion
    preview: Preview | None = None
    command: str = ""
    command_may_fail: bool = False
    problem: str = ""


@router.get("/")
async def page(service: Running, request: Request) -> Response:
    if not sign_in.may_look(request, service.settings):
        return await _sign_in_form(wrong=False)
    return await _models_page(service, request, Attempt())


async def _models_page(service: Service, request: Request, attempt: Attempt) -> Response:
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
        return await render("problem.html", status_of(error), problem=str(error))
    return await render(
        "models.html",
        status_of(attempt.error) if attempt.error else 200,
        about=service.server_metadata(),
        models=models,
        sections=[await _section(service, request, models[each.name], each) for each in chosen],
        following=following,
        report=report,
        usage=lambda entry: _usage(report, entry),
        root=_root_url(request),
        needs_key=_needs_key(service),
        attempt=attempt,
        text_fields=FIELDS,
    )


@router.post("/", name="page_form")
async def submit_form(service: Running, request: Request) -> Response:
    settings, headers = service.settings, dict(request.scope["headers"])
    may_look = sign_in.may_look(request, settings)
    length, limit = headers.get(b"content-length"), _TEXT_FORM_BYTES if may_look else _SIGN_IN_BYTES
    if length is None or int(length) > limit or b"content-encoding" in headers:
        if not may_look:
            return await _sign_in_form(wrong=True)
        return await render("problem.html", 413, problem=f"the form takes at most {limit} bytes")
    body = await read_body(headers, request.receive, request.scope["context"].claim, settings, ())
    form = dict(parse_qsl(body.decode("latin-1"), keep_blank_values=True))

    if "sign_out" in form:
        response = RedirectResponse("?", 303)
        for name, _ in sign_in.cookies(settings):
            response.delete_cookie(name)
        return response
    if "text" in form:
        return await (_try_text(service, request, form) if may_look else _sign_in_form(wrong=False))
    key = form.get("key", "").strip()
    headers[b"authorization"] = b"Bearer " + key.encode()
    if not sign_in.is_allowed(headers, settings):
        return await _sign_in_form(wrong=True)
    # With no path, the browser stays under whatever prefix a proxy has added.
    response = RedirectResponse(f"?{request.url.query}", 303)
    secure = _scheme(request) == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(*sign_in.cookie_of(key), secure=secure, httponly=True, samesite="lax")
    return response


async def _try_text(service: Service, request: Request, form: dict[str, str]) -> Response:
    attempt, query = Attempt(form["text"], form.get("others", "")), request.query_params
    # It has a context of its own, so that the model's latency leaves out drawing the page.
    context = service.begin()
    try:
        name, version = query.get("model", ""), parse_version(query.get("version"))
        await attempt.run(service, name, version, context)
    except Sparse8Error as error:
        attempt.error = error.with_traceback(None)
    finally:
        context.claim.release()
    status = status_of(attempt.error) if attempt.error else 200
    service.end(context, "page_text", status, attempt.error)
    return await _models_page(service, request, attempt)


async def _sign_in_form(wrong: bool) -> Response:
    response = await render("sign_in.html", 401, wrong=wrong)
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
    version = "" if entry.default else f"/versions/{entry.version}"
    url, needs_key = f"{_root_url(request)}/v2/models/{entry.name}{version}", _needs_key(service)
    try:
        preview = await service.previews.of(entry.name, int(entry.version))
        if command := text_command(url, preview.signature.task, needs_key):
            return _Section(versions, entry, preview, command)
        shapes = await service.previews.example_shapes(entry.name, int(entry.version))
    except Sparse8Error as error:
        return _Section(versions, entry, problem=str(error))
    inputs = preview.signature.inputs
    command = tensor_command(url, inputs, shapes or next(candidate_shapes(inputs)), needs_key)
    return _Section(versions, entry, preview, command, command_may_fail=shapes is None)


def _needs_key(service: Service) -> bool:
    return bool(service.settings.api_key or service.settings.infer_key)


def _root_url(request: Request) -> str:
    """As far as the server can tell. In a browser, the page's script puts in the true one."""
    root = f"{_scheme(request)}://{request.url.netloc}{request.scope.get('root_path', '')}"
    return root.replace("'", "%27")


def _scheme(request: Request) -> str:
    return "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme


def _usage(report: Report, entry: StoredVersion) -> tuple[int, ModelCounters]:
    """A version's bytes in memory, and its counts."""
    key = entry.name, int(entry.version)
    return report.model_bytes[key], report.counts.versions.get(key) or ModelCounters()
