import subprocess
import sys
from pathlib import Path

from tests.service.http.test_openapi import CHECKS
from tests.text.serving import text_server as text_server


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(text_server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run"]
    options = ["--seed=8", "--max-examples=10", "--phases=examples,coverage,fuzzing"]
    options += [f"--checks={','.join(CHECKS)}", "--suppress-health-check=all", "--include-tag=text"]
    done = subprocess.run(
        [*command, f"{text_server.url}/openapi.json", *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
