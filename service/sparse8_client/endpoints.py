"""Each route as a request and the way to read its answer, with no I/O: both clients share these."""

import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import httpx

from sparse8_client import tensors, upload_sources
from sparse8_client.errors import ClientError, ServerError, ServerWarning

T = TypeVar("T")
Version: TypeAlias = int | str | None


@dataclass(frozen=True)
class ApiRequest(Generic[T]):
    method: str
    path: str
    decode: Callable[[Mapping[str, str], bytearray], T]
    query: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""

    def result(self, response: httpx.Response, body: bytearray) -> T:
        if not response.is_success:
            raise _refusal(response, body)
        try:
            return self.decode(response.headers, body)
        except (KeyError, TypeError, ValueError) as cause:
            raise ClientError(
                f"the answer to {self.method} {self.path} is not a sparse8 server's: "
                f"it starts {bytes(body[:60])!r}"
            ) from cause


def upload(
    name: str, source: Any, format: str | None, layers: str | Sequence[str] | None, force: bool
) -> ApiRequest[dict[str, Any]]:
    path = model_path(name)
    format, body = upload_sources.encode_source(source, format)
    query = {"format": format, "layer": layers or [], **_forced(force)}
    return ApiRequest("PUT", path, _object, query, body=body)


def promote(source: str, name: str, version: Version, force: bool) -> ApiRequest[dict[str, Any]]:
    model_path(name)
    return ApiRequest(
        "POST", model_path(source, version) + "/promote", _object, {"to": name, **_forced(force)}
    )


def _forced(force: bool) -> dict[str, str]:
    return {"force": "true"} if force else {}


def warn_of(answer: dict[str, Any]) -> dict[str, Any]:
    """Raise the warnings of an upload or a promotion, at the line that asked for it."""
    changes = (
        f"this changes the inputs or outputs of {answer['name']}: {x}"
        for x in answer.get("changes", ())
    )
    for text in (*answer.get("warnings", ()), *changes):
        warnings.warn(text, ServerWarning, stacklevel=3)
    return answer


def infer(
    name: str,
    x: Any,
    version: Version,
    outputs: Sequence[str] | None,
    parameters: Mapping[str, Any],
) -> ApiRequest[tensors.Inference]:
    pieces = tensors.encode_request(x, outputs, parameters)
    return ApiRequest(
        "POST",
        model_path(name, version) + "/infer",
        tensors.decode_response,
        headers={tensors.HEADER_LENGTH: str(len(pieces[0]))},
        body=b"".join(pieces),
    )


def models() -> ApiRequest[list[dict[str, Any]]]:
    return ApiRequest("GET", "/v2/models", lambda _, body: list(json.loads(body)["models"]))


def metadata(name: str, version: Version) -> ApiRequest[dict[str, Any]]:
    return ApiRequest("GET", model_path(name, version), _object)


def download(name: str, version: Version, format: str) -> ApiRequest[bytes]:
    path = model_path(name, version) + "/weights"
    return ApiRequest("GET", path, lambda _, body: bytes(body), {"format": format})


def delete(name: str, version: Version) -> ApiRequest[None]:
    return ApiRequest("DELETE", model_path(name, version), lambda _, body: None)


def model_path(name: str, version: Version = None) -> str:
    # Checked here too, as "/", "?" or ".." would send the request to another route.
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", name):
        raise ClientError(
            f"name is {name!r:.140}; it must be 1 to 128 of A-Za-z0-9._- "
            "and start with a letter or digit"
        )
    if version is None:
        return f"/v2/models/{name}"
    if not re.fullmatch(r"[1-9][0-9]*", str(version)):
        raise ClientError.about("version", f"is {version!r:.140}; it must be a whole number from 1")
    return f"/v2/models/{name}/versions/{version}"


def _object(headers: Mapping[str, str], body: bytearray) -> dict[str, Any]:
    return dict(json.loads(body))


def _refusal(response: httpx.Response, body: bytearray) -> ServerError:
    status = response.status_code
    try:
        answer = json.loads(body)
        error = ServerError(str(answer["error"]), status, answer.get("code"))
    except (KeyError, TypeError, ValueError):  # a proxy's page, or another server's
        message = f"the server answered {status} {response.reason_phrase}: {bytes(body[:200])!r}"
        return ServerError(message, status)
    error.field = answer.get("field")
    error.parts = answer.get("parts")
    return error
