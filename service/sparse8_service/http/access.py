"""Who may ask: the holder of a key, or with no key anyone but a foreign web page."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from sparse8.errors import option, shown
from sparse8_service.core.keys import Keys
from sparse8_service.errors import ForbiddenError
from sparse8_service.process.settings import Settings

Headers = dict[bytes, bytes]


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys = Keys(settings) if settings.api_key or settings.infer_key else None
        self._any_host = settings.no_auth
        self._allowed_hosts = set(settings.allowed_hosts.lower().replace(",", " ").split())
        self._own_names = {"localhost", *(host.partition(":")[0] for host in self._allowed_hosts)}
        self._last_own_host = b"localhost"

    def check(self, headers: Headers) -> bool:
        """Refuse the request, or return whether it may upload, delete and read weights."""
        if self._keys:
            return self._keys.check(headers.get(b"authorization", b""))
        self._check_page(headers)
        return True

    def _check_page(self, headers: Headers) -> None:
        host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
        if origin is not None:
            page = origin.partition(b"://")[2].lower()
            if page != host.lower() and not self._is_own_proxy(page.decode("latin-1"), headers):
                raise ForbiddenError(
                    f"Origin is {shown(origin.decode('latin-1'))}; a server with no key answers "
                    "only its own web pages. Have a proxy pass on the Host header, or list the "
                    f"proxy's host and port in {option('allowed_hosts')}"
                )
        # A page can point its own name at this machine, and then Origin and Host agree.
        if host != self._last_own_host and (origin is not None or not self._any_host):
            if not self._is_own(host.decode("latin-1")):
                raise ForbiddenError(
                    f"Host is {shown(host.decode('latin-1'))}; with no key it must be localhost, "
                    f"an IP address or a name in {option('allowed_hosts')}"
                )
            self._last_own_host = host

    def _is_own_proxy(self, page: str, headers: Headers) -> bool:
        """For a proxy that replaces Host. Only a browser sets Sec-Fetch-Site, and no page can."""
        is_same_origin = headers.get(b"sec-fetch-site") == b"same-origin"
        return page in self._allowed_hosts or (is_same_origin and self._is_own(page))

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._own_names or bool(ip_address(name))
        except ValueError:
            return False
