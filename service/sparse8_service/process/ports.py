"""Takes the server's ports."""

import socket

from sparse8.errors import Sparse8Error, option, shown


def bind(host: str, port: int, setting: str) -> socket.socket:
    """Take the port now, to fail before the kernels compile; it opens after they have."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio's own loop sets TCP_NODELAY only where the protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # On Windows, SO_REUSEADDR would let a second server take a port that is in use.
    reuse = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
    listener.setsockopt(socket.SOL_SOCKET, reuse, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise cannot_listen(host, port, setting, error.strerror) from None
    return listener


def listen(listener: socket.socket) -> socket.socket:
    """Two servers that start together can both bind a port. uvloop hides the loser's failure."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:
        raise cannot_listen(host, port, "port", error.strerror) from None
    return listener


def cannot_listen(host: str, port: int, setting: str, reason: str | None) -> Sparse8Error:
    return Sparse8Error(
        f"cannot listen on {option('host')} {shown(host)} {option(setting)} {port}: {reason}"
    )


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
