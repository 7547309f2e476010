"""Fills the page's templates. The page has one small script, and loads nothing from anywhere."""

import asyncio
import base64
import hashlib
import json
import math
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from fastapi import Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from sparse8_service.http.page.density_png import picture

_SCRIPT = (files(__package__) / "templates" / "address.js").read_text()
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    f"script-src 'sha256-{_SCRIPT_HASH}'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_CARD_DEPTH, _CARD_VALUE_LENGTH = 3, 200


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _printable(text: str) -> str:
    """Escapes what would be invisible, or would turn the text around it backwards."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _card_rows(fields: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """A card's single values. Its tables, such as the layers' errors, are left to the metadata."""
    for name, value in fields.items():
        if isinstance(value, dict) and len(path) < _CARD_DEPTH:
            yield from _card_rows(value, (*path, name))
        elif value is not None and value != [] and name != "warnings":
            text = value if isinstance(value, str) else json.dumps(value)
            if not isinstance(value, list | dict) or len(text) <= _CARD_VALUE_LENGTH:
                shown = f"{value:.4g}" if isinstance(value, float) else text[:_CARD_VALUE_LENGTH]
                yield ".".join((*path, name)), shown


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters |= {
    "card_rows": _card_rows,
    "duration": _duration,
    "picture": picture,
    "printable": _printable,
}
_templates.globals |= {"inf": math.inf, "script": _SCRIPT}


async def render(template: str, status: int, **values: Any) -> Response:
    """In a thread: a few networks make thousands of pictures, and inference must not wait."""
    text = await asyncio.to_thread(lambda: _templates.get_template(template).render(values))
    return HTMLResponse(text, status, _HEADERS)
