"""Takes from this process what Windows lacks, and logs each connection's TCP_NODELAY."""

import asyncio  # noqa: F401  (it needs some of what is taken, as it is imported for this system)
import json
import os
import platform
import socket
import sys
from pathlib import Path

platform.system = lambda: "Windows"
for name in ("nice", "fork", "register_at_fork", "sched_getaffinity", "killpg"):
    delattr(os, name)
sys.modules.update(dict.fromkeys(["uvloop", "resource"]))
_open, _close = os.open, socket.socket.close


def _open_only_files(path, flags, *arguments, **options):
    if Path(path).is_dir():
        raise PermissionError(13, "Permission denied", path)
    return _open(path, flags, *arguments, **options)


def _log_and_close(self):
    is_tcp = self.fileno() >= 0 and self.family == socket.AF_INET
    if is_tcp and not self.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        no_delay = self.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        print(json.dumps({"event": "connection closed", "no_delay": no_delay}), file=sys.stderr)
    _close(self)


os.open, socket.socket.close = _open_only_files, _log_and_close
