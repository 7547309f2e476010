"""A real server whose calls wait, just before they compute, for as long as a test says."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from time import sleep


class Hold:
    """The test and the server share it through files."""

    def __init__(self, folder):
        self.prefix = sys.executable, "-P", __file__, folder
        self._wanted, self._reached = Path(folder, "wanted"), Path(folder, "reached")

    @contextmanager
    def calls(self):
        self._reached.unlink(missing_ok=True)
        self._wanted.touch()
        try:
            yield
        finally:
            self._wanted.unlink()

    def has_a_call(self):
        return self._reached.exists()

    def wait_if_wanted(self):
        while self._wanted.exists():
            self._reached.touch()
            sleep(0.01)


@contextmanager
def new_hold():
    """Give its `prefix` to `running_server`."""
    with tempfile.TemporaryDirectory(prefix="sparse8-") as folder:
        yield Hold(folder)


def _serve(folder, _program, *arguments):
    from sparse8.runtime import Model
    from sparse8_cli import main

    hold, execute = Hold(folder), Model.execute

    def execute_when_let(*call):
        hold.wait_if_wanted()
        return execute(*call)

    Model.execute = execute_when_let
    main(arguments)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
