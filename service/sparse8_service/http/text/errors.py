"""An error's body, in the shape that a route's clients read."""

import re
from typing import Any

_PREFIX = r"(?:/v2/models/[^/]+(?:/versions/[^/]+)?)?"
_OPENAI = re.compile(_PREFIX + r"/(?:v1/(?!rerank).*|embeddings)")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error"}
_TEI_TYPES = {500: "Backend", 503: "Overloaded"}


def in_dialect(body: dict[str, Any], status: int, path: str, is_text_route: bool) -> dict[str, Any]:
    """From the body that every other route has."""
    if _OPENAI.fullmatch(path):
        kind = (
            "server_error" if status >= 500 else _OPENAI_TYPES.get(status, "invalid_request_error")
        )
        error = {"message": body["error"], "type": kind, "param": body.get("field")}
        return {"error": error | {"code": body["code"]}}
    if is_text_route:
        # /rerank has two dialects, and may fail before its body tells which: this suits both.
        return body | {"error_type": _TEI_TYPES.get(status, "Validation"), "message": body["error"]}
    return body
