import json
from dataclasses import dataclass

import pytest

from sparse8_cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line of a failure."""
        assert self.status != 0
        assert not self.out
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run `sparse8` in an empty directory. The first argument is split at spaces."""
    monkeypatch.chdir(tmp_path)
    for variable in "SPARSE8_URL", "SPARSE8_API_KEY", "FORCE_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(variable, raising=False)

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *more])
        return Result(stop.value.code, *capsys.readouterr())

    return run
