"""One text request, from its body to its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sparse8.errors import shown
from sparse8.text import Task, TextCall, TextTasks
from sparse8_service.core.request_context import RequestContext
from sparse8_service.core.service import Service
from sparse8_service.core.text.runner import tasks_of
from sparse8_service.errors import RequestError, UnknownModelError
from sparse8_service.http.access import Headers
from sparse8_service.http.body import read_body
from sparse8_service.http.sending import JSON, send_answer
from sparse8_service.http.text import bodies
from sparse8_service.process.child import parses_quickly, run_in_child
from sparse8_service.registry.registry import check_name
from sparse8_service.registry.residency import Resident

T = TypeVar("T")
_LIMITS = "max_json_bytes", "max_infer_json_bytes"
#: Up to these, parsing and encoding take well under a millisecond, and are done at once.
_QUICK_BYTES, _QUICK_TOKENS = 2**16, 256
#: A float32 as JSON, over its four bytes.
JSON_GROWTH = 4


class JsonList(NamedTuple):
    """An answer whose one long list is encoded an item at a time."""

    items: Iterable[Any]
    #: The list's key, if it is in an object, and that object's other fields.
    key: str | None = None
    others: dict[str, Any] | None = None

    def pieces(self) -> Iterator[bytes]:
        if self.key:
            yield orjson.dumps({**(self.others or {}), self.key: []}).removesuffix(b"[]}")
        yield b"["
        for index, item in enumerate(self.items):
            comma = b"," if index else b""
            if isinstance(item, JsonList):
                yield comma
                yield from item.pieces()
            else:
                yield comma + orjson.dumps(item, option=orjson.OPT_SERIALIZE_NUMPY)
        yield b"]}" if self.key else b"]"


@dataclass
class TextExchange:
    """What a dialect's handler works with."""

    service: Service
    context: RequestContext
    resident: Resident
    token_count: int = 0
    truncated_count: int = 0

    @property
    def tasks(self) -> TextTasks:
        return tasks_of(self.resident)

    async def run(
        self, samples: Sequence[Any], prepare: Callable[[TextTasks], TextCall[T]], query: str = ""
    ) -> T:
        answer = await self.service.texts.run(
            self.resident, samples, prepare, self.context, JSON_GROWTH, query
        )
        self.token_count, self.truncated_count = answer.token_count, answer.truncated_count
        return answer.value


class TextRoute(NamedTuple):
    #: For the metrics and the log.
    name: str
    #: None if any text model will do.
    task: Task | None
    body: type[bodies.TextBody]
    handle: Callable[[Any, TextExchange], Awaitable[JsonList]]


class TextResponse(Response):
    """Does its work when it is sent, so that it can be called with no router."""

    background = None

    def __init__(self, route: TextRoute, name: str | None, version: int | None) -> None:
        self.route = route
        self._name, self._version = name, version

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service: Service = scope["app"].state.service
        context: RequestContext = scope["context"]
        if self._name:
            context.aim_at(self._name, self._version)
        body = await self._read(service, dict(scope["headers"]), receive, context)
        name = await choose_model(service, self.route.task, self._name, body.model)
        resident = await service.model_to_call(name, self._version, context)
        exchange = TextExchange(service, context, resident)
        if self.route.task:
            exchange.tasks.require(self.route.task)

        answer = await self.route.handle(body, exchange)
        if exchange.token_count <= _QUICK_TOKENS:
            pieces = list(answer.pieces())
        else:
            pieces = await service.gil_queue.collect(answer.pieces())
        headers = [
            JSON,
            (b"x-model-name", resident.name.encode()),
            (b"x-model-version", b"%d" % resident.version),
            (b"x-compute-tokens", b"%d" % exchange.token_count),
            (b"x-truncated-texts", b"%d" % exchange.truncated_count),
        ]
        del body, resident, exchange, answer  # a slow client must keep only the pieces
        await send_answer(headers, [*pieces], send, context.claim)

    async def _read(
        self, service: Service, headers: Headers, receive: Receive, context: RequestContext
    ) -> bodies.TextBody:
        encoded = await read_body(headers, receive, context.claim, service.settings, _LIMITS)
        arguments = self.route.body, encoded, service.settings
        if len(encoded) <= _QUICK_BYTES:
            return bodies.parse(*arguments)
        job: asyncio.Future[bodies.TextBody]
        if parses_quickly(encoded, len(encoded)):
            job = service.executors.codecs.submit(bodies.parse, *arguments)
        else:
            job = service.executors.children.submit(run_in_child, bodies.parse, *arguments)
        return await context.unless_abandoned(job)


async def choose_model(
    service: Service, task: Task | None, in_path: str | None, asked: str | None
) -> str:
    """`asked` is the request's own `model`. Where both name one, they must agree."""
    if not asked:
        return in_path or await service.text_models.only(task)
    if asked != in_path:
        try:
            check_name(asked)
        except RequestError:  # such as a hub id
            raise UnknownModelError(
                f"there is no model {shown(asked)}; GET /v1/models lists the names"
            ) from None
        if in_path:
            await service.signature(asked, None)
            raise RequestError(
                f"the path names the model {shown(in_path)} and the request {shown(asked)}; "
                "they must be the same"
            )
    return asked
