"""`--force`, and the question that `delete` asks."""

import os
import subprocess
import sys
from uuid import uuid4

import pytest

from sparse8 import formats
from sparse8.spec import LayerState
from sparse8_client import Client, ServerError, ServerWarning
from tests.layers import random_state


@pytest.fixture
def name(cli, server, monkeypatch):
    """A model with two versions, beside `NAME.narrow`, which has other outputs."""
    monkeypatch.setenv("SPARSE8_URL", server.url)
    name = f"cli-{uuid4().hex}"
    for model, width, seed in (name, 4, 0), (name, 4, 1), (f"{name}.narrow", 2, 0):
        formats.write_file([LayerState.parse(random_state(width, 8, seed=seed))], "m.json")
        assert cli(f"upload {model} m.json").status == 0
    return name


def versions(cli, name):
    return [each["version"] for each in cli("list --json").json["models"] if each["name"] == name]


def test_a_promotion_that_breaks_callers_needs_force(cli, name):
    assert "--force" in cli(f"promote {name}.narrow {name}").error
    assert versions(cli, name) == ["1", "2"]
    forced = cli(f"promote {name}.narrow {name} --force --json")
    assert forced.json["version"] == "3"
    assert "warning: this changes the inputs or outputs" in forced.err


def test_the_clients_force(name, server):
    with Client(server.url) as client:
        with pytest.raises(ServerError) as caught:
            client.promote(f"{name}.narrow", name)
        assert (caught.value.code, caught.value.field) == ("would_break_callers", "force")
        with pytest.warns(ServerWarning, match="'output' was"):
            assert client.promote(f"{name}.narrow", name, force=True)["version"] == "3"


def test_an_upload_that_reads_the_same_bytes_otherwise_needs_force(cli, name):
    for scale in 0.5, 0.25:
        state = LayerState.parse(random_state(4, 8) | {"input_scale": scale, "input_zero_point": 0})
        formats.write_file([state], f"{scale}.json")
    assert cli(f"upload {name}.static 0.5.json").status == 0
    assert "--force" in cli(f"upload {name}.static 0.25.json").error
    assert cli(f"upload {name}.static 0.25.json --force --json").json["version"] == "2"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_delete_asks_on_a_terminal(cli, name):
    def delete(typed):
        keyboard, terminal = os.openpty()
        os.write(keyboard, typed)
        line = [sys.executable, "-m", "sparse8_cli", "delete", name]
        done = subprocess.run(line, stdin=terminal, stderr=terminal, timeout=60)
        shown = os.read(keyboard, 4096).decode()
        os.close(keyboard)
        os.close(terminal)
        assert f"Delete all 2 versions of {name}?" in shown
        return done.returncode

    assert delete(b"\n") == 1
    assert versions(cli, name) == ["1", "2"]
    assert delete(b"y\n") == 0
    assert versions(cli, name) == []
