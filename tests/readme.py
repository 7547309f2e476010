"""Follows the README as a reader would, on a port and a store of its own."""

import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager

from tests.deployed import ROOT, free_port, run, wait_until_ready
from tests.servers import clean_environment

TEXT = (ROOT / "README.md").read_text()


def follow(directory, *make_flags):
    """Start `make run` in `directory`, and run every later code block in one shell there."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    env = clean_environment() | {
        "SPARSE8_PORT": str(port),
        "SPARSE8_URL": url,
        "SPARSE8_STORE": str(directory / "store"),
        "TMPDIR": str(directory),
        "MAKEFLAGS": "",
    }
    # A `console` block downloads a model, so it is left to `make test-peers`.
    (_, first), *blocks = re.findall(r"^```(sh|python)\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)
    serve = shlex.split(first.splitlines()[0], comments=True)
    script = "\n".join(_as_shell(*block) for block in blocks).replace("http://127.0.0.1:8000", url)

    with _started(*serve, *make_flags, cwd=directory, env=env) as server:
        wait_until_ready(url, server)
        printed = run("sh", "-ec", script, cwd=directory, env=env)
    assert re.search(r"The answer holds `(.+?)`", TEXT)[1] in printed


def _as_shell(language, code):
    return {"sh": code, "python": f"python -c {shlex.quote(code)}"}[language]


@contextmanager
def _started(*command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
