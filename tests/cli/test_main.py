import subprocess
import sys
from importlib.metadata import version

import pytest

COMMANDS = "serve compress inspect convert bench upload infer list download delete"


@pytest.mark.parametrize("command", ["", *COMMANDS.split()])
def test_help_loads_nothing_heavy(command):
    arguments = ["-X", "importtime", "-m", "sparse8_cli", *command.split(), "--help"]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"Usage: sparse8 {command}")
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numba", "fastapi", "httpx", "onnx"}
    # These make their flags from tables: the call's parameters, the formats and the settings.
    assert command in ("infer", "upload") or "numpy" not in loaded
    assert command == "serve" or "pydantic_settings" not in loaded


def test_no_arguments_lists_the_commands(cli):
    assert set(COMMANDS.split()) <= set(cli("").out.split())


@pytest.mark.parametrize("command", ["", *COMMANDS.split()])
def test_h_is_help(cli, command):
    result = cli(f"{command} -h")
    assert result.out.startswith(f"Usage: sparse8 {command}")
    assert result == cli(f"{command} --help")


def test_version(cli):
    assert cli("--version").out == f"sparse8 {version('sparse8')}\n"


def test_bad_usage_is_one_line_and_status_2(cli):
    result = cli("inspcet")
    assert "Did you mean 'inspect'" in result.error
    assert result.status == 2


def test_serve_fails_in_one_line_too(cli):
    assert "--prot" in cli("serve --prot 0").error
    assert "--port" in cli("serve --port -1").error


def test_a_missing_file_is_one_line_whatever_its_name(cli):
    result = cli("inspect", "a\n\x1b[2J[red].json")
    assert result.error == r"error: a\n\x1b[2J[red].json: No such file or directory"
    assert result.status == 1
