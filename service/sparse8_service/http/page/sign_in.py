"""A browser cannot send a bearer key, so it trades one for a cookie that opens only this page."""

import hmac

from fastapi import Request

from sparse8_service.errors import UnauthorizedError
from sparse8_service.http.access import Access
from sparse8_service.process.settings import Settings


def cookie_of(key: str) -> tuple[str, str]:
    """Its name and its value.

    Browsers share cookies among a host's ports. So the value must not give the key away, and a
    server with another key needs another name.
    """
    name, value = (
        hmac.new(key.encode(), part, "sha256").hexdigest() for part in (b"name", b"page")
    )
    return f"sparse8-{name[:8]}", value


def cookies(settings: Settings) -> list[tuple[str, str]]:
    keys = filter(None, (settings.api_key, settings.infer_key))
    return [cookie_of(key.get_secret_value()) for key in keys]


def may_look(request: Request, settings: Settings) -> bool:
    for name, value in cookies(settings):
        if hmac.compare_digest(request.cookies.get(name, "").encode(), value.encode()):
            return True
    return is_allowed(dict(request.scope["headers"]), settings)


def is_allowed(headers: dict[bytes, bytes], settings: Settings) -> bool:
    try:
        Access(settings).check(headers)
    except UnauthorizedError:
        return False
    return True
