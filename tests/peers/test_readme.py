"""The README's `console` blocks, with the models that they name."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.reviews import labelled_reviews, sentences
from tests import readme
from tests.deployed import free_port, run
from tests.servers import clean_environment


@pytest.mark.timeout(1200)
def test_from_a_hub_id_to_an_answer(tmp_path):
    # Too few to show that any pruning keeps 0.97, which spares the search.
    reviews = [sentences(each) for each in list(labelled_reviews())[:100]]
    (tmp_path / "reviews.txt").write_text("\n".join(each[0] for each in reviews if each), "utf-8")
    port = free_port()
    blocks = re.findall(r"^```console\n(.*?)^```", readme.TEXT, re.DOTALL | re.MULTILINE)
    commands = re.sub(r"^\$ ", "echo; ", "".join(blocks), flags=re.MULTILINE)
    script = f"trap 'kill $!; wait' EXIT\n{commands.replace(':8000', f':{port}')}"
    env = clean_environment() | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SPARSE8_PORT": str(port),
        "SPARSE8_URL": f"http://127.0.0.1:{port}",
        "SPARSE8_STORE": str(tmp_path / "store"),
    }
    printed = run("sh", "-ec", script, cwd=tmp_path, env=env).splitlines()

    embeddings = next(json.loads(line) for line in printed if line.startswith('{"object"'))
    vector = embeddings["data"][0]["embedding"]
    assert (len(vector), np.linalg.norm(vector)) == (384, pytest.approx(1, abs=1e-4))
    best, _ = json.loads(printed[-1])
    assert best["label"] == "POSITIVE"
    assert best["score"] > 0.99
