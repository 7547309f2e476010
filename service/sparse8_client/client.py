"""The two clients. They differ only in how they wait."""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

import httpx

from sparse8_client import endpoints, text
from sparse8_client.endpoints import ApiRequest, T, Version
from sparse8_client.errors import ClientError, TransportError
from sparse8_client.tensors import Inference, shaped_like

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)
Progress: TypeAlias = Callable[[Literal["send", "receive"], int, int | None], None]

CHUNK_BYTES = 1 << 20
LONGEST_PAUSE = 10.0


class _BaseClient(Generic[Http]):
    _http_class: type[Http]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float | None = 120.0,
        retries: int = 3,
        progress: Progress | None = None,
    ) -> None:
        """`timeout` bounds each wait on the network. A 503 is tried again `retries` times."""
        if api_key is None:
            api_key = os.environ.get("SPARSE8_API_KEY", "")
        api_key = api_key.strip()  # a key read from a file ends in a newline
        if not (api_key.isascii() and api_key.isprintable()):
            raise ClientError.about(
                "api_key", "(or SPARSE8_API_KEY) must hold only printable ASCII characters"
            )
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http: Http = self._http_class(base_url=_url(url), headers=headers, timeout=timeout)
        self._retries = retries
        self._progress: Progress = progress or (lambda direction, done, total: None)

    def _request(self, call: ApiRequest[T], chunks: Any) -> httpx.Request:
        return self._http.build_request(
            call.method,
            call.path,
            params=call.query,
            headers=call.headers | {"Content-Length": str(len(call.body))},
            content=chunks if len(call.body) > CHUNK_BYTES else call.body,
        )

    def _chunks(self, body: bytes) -> Iterator[bytes]:
        for start in range(0, len(body), CHUNK_BYTES):
            yield body[start : start + CHUNK_BYTES]
            self._progress("send", min(start + CHUNK_BYTES, len(body)), len(body))

    def _report_received(self, response: httpx.Response) -> None:
        length = response.headers.get("Content-Length")
        self._progress("receive", response.num_bytes_downloaded, int(length) if length else None)

    def _pause(self, response: httpx.Response, attempt: int) -> float | None:
        """Seconds to wait before trying again; None if this answer is final."""
        if response.status_code != 503 or attempt >= self._retries:
            return None
        asked = response.headers.get("Retry-After", "")
        seconds = float(asked) if asked.isdecimal() else 0.25 * 2.0 ** min(attempt, 6)
        # Jitter keeps clients that were refused together from returning together.
        return min(seconds * random.uniform(1, 1.25), LONGEST_PAUSE)

    @contextmanager
    def _transport_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as cause:
            url = self._http.base_url.copy_with(userinfo=b"")
            reason = str(cause) or type(cause).__name__
            raise TransportError(f"no answer from {url}: {reason}") from cause


def _url(given: str) -> httpx.URL:
    rule = "it must be like http://127.0.0.1:8000"
    try:
        url = httpx.URL(given)
    except httpx.InvalidURL as cause:
        raise ClientError.about("url", f"is not valid ({cause}); {rule}") from None
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
        raise ClientError.about("url", f"is {given!r}; {rule}")
    return url


class Client(_BaseClient[httpx.Client]):
    """A connection pool to one server. Threads may share it."""

    _http_class = httpx.Client

    def upload(
        self,
        name: str,
        source: Any,
        *,
        format: str | None = None,
        layers: Sequence[str] | None = None,
        force: bool = False,
    ) -> dict[str, Any]:
        """Store a path, bytes, a layer, a model, a network or a state as a new version."""
        return endpoints.warn_of(self._send(endpoints.upload(name, source, format, layers, force)))

    def promote(
        self, source: str, name: str, *, version: Version = None, force: bool = False
    ) -> dict[str, Any]:
        """Copy a version of `source`, on the server, to be the latest of `name`.

        The server refuses a change of the inputs or outputs of `name`, unless `force` is set.
        """
        return endpoints.warn_of(self._send(endpoints.promote(source, name, version, force)))

    def infer(
        self,
        name: str,
        x: Any,
        *,
        version: Version = None,
        outputs: Sequence[str] | None = None,
        **parameters: Any,
    ) -> Any:
        """Run a model on an array, or on a mapping of named arrays, which gets a dict back."""
        call = endpoints.infer(name, x, version, outputs, parameters)
        return shaped_like(x, self._send(call))

    def infer_with_details(
        self,
        name: str,
        x: Any,
        *,
        version: Version = None,
        outputs: Sequence[str] | None = None,
        **parameters: Any,
    ) -> Inference:
        """Like `infer`, with the version that answered and an 8-bit output's qparams."""
        return self._send(endpoints.infer(name, x, version, outputs, parameters))

    def embed(
        self,
        name: str,
        texts: Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
        normalize: bool | None = None,
        *,
        version: Version = None,
    ) -> text.Floats:
        """float32 [texts, width], as `TextModel.embed` gives."""
        call = text.embed(name, version, texts, prompt_name, dimensions, truncate, normalize)
        return self._send_all(call)

    def rerank(
        self,
        name: str,
        query: str,
        documents: Iterable[str],
        raw_scores: bool = False,
        truncate: bool = True,
        *,
        version: Version = None,
    ) -> text.Floats:
        """float32 [documents], in their order."""
        return self._send_all(text.rerank(name, version, query, documents, raw_scores, truncate))

    def classify(
        self,
        name: str,
        texts: Iterable[str | Sequence[str]],
        raw_scores: bool = False,
        truncate: bool = True,
        *,
        version: Version = None,
    ) -> text.Floats:
        """float32 [texts, labels]. The model's metadata names the labels."""
        return self._send_all(text.classify(name, version, texts, raw_scores, truncate))

    def tag(
        self, name: str, texts: Iterable[str], truncate: bool = True, *, version: Version = None
    ) -> text.Entities:
        """For each text its entities: dicts of `label`, `score`, `start`, `end` and `text`."""
        return self._send_all(text.tag(name, version, texts, truncate))

    def models(self) -> list[dict[str, Any]]:
        """Each version's `name`, `version`, `state`, `bytes`, `created`, `default`, `loaded`."""
        return self._send(endpoints.models())

    def metadata(self, name: str, *, version: Version = None) -> dict[str, Any]:
        return self._send(endpoints.metadata(name, version))

    def download(self, name: str, *, version: Version = None, format: str = "safetensors") -> bytes:
        return self._send(endpoints.download(name, version, format))

    def delete(self, name: str, *, version: Version = None) -> None:
        """Delete one version, or all of them."""
        self._send(endpoints.delete(name, version))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send_all(self, call: text.TextRequests[T]) -> T:
        for request in call.requests():
            self._send(request)
        return call.result()

    def _send(self, call: ApiRequest[T]) -> T:
        attempt = 0
        while True:
            request, body = self._request(call, self._chunks(call.body)), bytearray()
            with self._transport_errors(), closing(self._http.send(request, stream=True)) as answer:
                for chunk in answer.iter_bytes():
                    body += chunk
                    self._report_received(answer)
            if (pause := self._pause(answer, attempt)) is None:
                return call.result(answer, body)
            time.sleep(pause)
            attempt += 1


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """`Client` for asyncio: the same methods, awaited."""

    _http_class = httpx.AsyncClient

    async def upload(
        self,
        name: str,
        source: Any,
        *,
        format: str | None = None,
        layers: Sequence[str] | None = None,
        force: bool = False,
    ) -> dict[str, Any]:
        call = await asyncio.to_thread(endpoints.upload, name, source, format, layers, force)
        return endpoints.warn_of(await self._send(call))

    async def promote(
        self, source: str, name: str, *, version: Version = None, force: bool = False
    ) -> dict[str, Any]:
        return endpoints.warn_of(await self._send(endpoints.promote(source, name, version, force)))

    async def infer(
        self,
        name: str,
        x: Any,
        *,
        version: Version = None,
        outputs: Sequence[str] | None = None,
        **parameters: Any,
    ) -> Any:
        call = endpoints.infer(name, x, version, outputs, parameters)
        return shaped_like(x, await self._send(call))

    async def infer_with_details(
        self,
        name: str,
        x: Any,
        *,
        version: Version = None,
        outputs: Sequence[str] | None = None,
        **parameters: Any,
    ) -> Inference:
        return await self._send(endpoints.infer(name, x, version, outputs, parameters))

    async def embed(
        self,
        name: str,
        texts: Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
        normalize: bool | None = None,
        *,
        version: Version = None,
    ) -> text.Floats:
        call = text.embed(name, version, texts, prompt_name, dimensions, truncate, normalize)
        return await self._send_all(call)

    async def rerank(
        self,
        name: str,
        query: str,
        documents: Iterable[str],
        raw_scores: bool = False,
        truncate: bool = True,
        *,
        version: Version = None,
    ) -> text.Floats:
        return await self._send_all(
            text.rerank(name, version, query, documents, raw_scores, truncate)
        )

    async def classify(
        self,
        name: str,
        texts: Iterable[str | Sequence[str]],
        raw_scores: bool = False,
        truncate: bool = True,
        *,
        version: Version = None,
    ) -> text.Floats:
        return await self._send_all(text.classify(name, version, texts, raw_scores, truncate))

    async def tag(
        self, name: str, texts: Iterable[str], truncate: bool = True, *, version: Version = None
    ) -> text.Entities:
        return await self._send_all(text.tag(name, version, texts, truncate))

    async def models(self) -> list[dict[str, Any]]:
        return await self._send(endpoints.models())

    async def metadata(self, name: str, *, version: Version = None) -> dict[str, Any]:
        return await self._send(endpoints.metadata(name, version))

    async def download(
        self, name: str, *, version: Version = None, format: str = "safetensors"
    ) -> bytes:
        return await self._send(endpoints.download(name, version, format))

    async def delete(self, name: str, *, version: Version = None) -> None:
        await self._send(endpoints.delete(name, version))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _send_all(self, call: text.TextRequests[T]) -> T:
        for request in call.requests():
            await self._send(request)
        return call.result()

    async def _send(self, call: ApiRequest[T]) -> T:
        attempt = 0
        while True:
            request, body = self._request(call, self._async_chunks(call.body)), bytearray()
            with self._transport_errors():
                async with aclosing(await self._http.send(request, stream=True)) as answer:
                    async for chunk in answer.aiter_bytes():
                        body += chunk
                        self._report_received(answer)
            if (pause := self._pause(answer, attempt)) is None:
                return call.result(answer, body)
            await asyncio.sleep(pause)
            attempt += 1

    async def _async_chunks(self, body: bytes) -> AsyncIterator[bytes]:
        for chunk in self._chunks(body):
            yield chunk
