"""A browser cannot send a bearer key, so it trades one for a cookie that opens only this page."""

import hmac

from fastapi import Request

from sparse8_service.errors import UnauthorizedError
from sparse8_service.http.access import Access
from sparse8_service.process.settings import Settings

COOKIE = "sparse8-page"


def token_of(key: str) -> str:
    """Browsers share cookies among a host's ports, so the cookie must not give the key away."""
    return hmac.new(key.encode(), COOKIE.encode(), "sha256").hexdigest()


def may_look(request: Request, settings: Settings) -> bool:
    given = request.cookies.get(COOKIE, "").encode()
    for key in filter(None, (settings.api_key, settings.infer_key)):
        if hmac.compare_digest(given, token_of(key.get_secret_value()).encode()):
            return True
    return is_allowed(dict(request.scope["headers"]), settings)


def is_allowed(headers: dict[bytes, bytes], settings: Settings) -> bool:
    try:
        Access(settings).check(headers)
    except UnauthorizedError:
        return False
    return True
