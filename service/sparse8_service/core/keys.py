"""The bearer keys, and what each allows."""

from hmac import compare_digest

from sparse8_service.errors import ForbiddenError, UnauthorizedError
from sparse8_service.process.settings import Settings


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._keys = [
            (key.get_secret_value().encode(), may_manage)
            for key, may_manage in ((settings.api_key, True), (settings.infer_key, False))
            if key
        ]

    def check(self, authorization: bytes) -> bool:
        """Refuse `Bearer <key>`, or return whether it may upload, delete and read weights."""
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthorizedError("this server needs a key; send Authorization: Bearer <key>")
        for key, may_manage in self._keys:
            if compare_digest(given.strip(), key):
                return may_manage
        raise UnauthorizedError("the key in Authorization is not one of this server's")


def require_manager(may_manage: bool) -> None:
    if not may_manage:
        raise ForbiddenError("this key allows only inference and metadata; use the API key")
