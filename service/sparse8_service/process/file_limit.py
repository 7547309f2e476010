"""Shares the limit on open files, so that connections leave some for the store and the logs."""

from contextlib import suppress
from typing import NamedTuple

from sparse8_service.process.settings import Settings

_ENOUGH_FILES = 2**16
_MAX_RESERVED_FILES = 256


class ConnectionLimits(NamedTuple):
    http: int
    grpc: int


def connection_limits(settings: Settings) -> ConnectionLimits:
    files = _raise_file_limit()
    connections = files - min(_MAX_RESERVED_FILES, files // 2)
    grpc = connections // 4 if settings.grpc_port else 0
    return ConnectionLimits(connections - grpc, grpc)


def _raise_file_limit() -> int:
    """The usual soft limit of 1,024 is only for programs that use select()."""
    try:
        import resource
    except ImportError:  # Windows has no such limit on sockets
        return _ENOUGH_FILES

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(ValueError, OSError):  # macOS has a lower limit than it states
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        return wanted
    return soft
