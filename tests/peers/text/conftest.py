import os
import shlex
from pathlib import Path

import pytest

import sparse8
from tests.cli.conftest import cli as cli
from tests.peers.text.tiny import texts

os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "false"
os.environ["LANGSMITH_TRACING"] = "false"


@pytest.fixture
def compressed(cli):
    """Quantizes the model in the folder `m`, as a user would."""

    def compress(flags="", pairs=False):
        lines = map("\t".join, zip(texts(60), texts(60, 1), strict=True)) if pairs else texts(60)
        Path("lines.txt").write_text("\n".join(lines))
        result = cli("compress m --text lines.txt -o m.safetensors", *shlex.split(flags))
        assert result.status == 0, result.err
        return sparse8.load("m.safetensors")

    return compress
