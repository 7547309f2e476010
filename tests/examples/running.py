import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, server):
    """Run an example against `server`, and return the lines that it printed."""
    program = sys.executable if name.endswith(".py") else "sh"
    environment = os.environ | {"SPARSE8_URL": server.url}
    printed = subprocess.check_output([program, EXAMPLES / name], env=environment, text=True)
    return printed.strip().splitlines()
