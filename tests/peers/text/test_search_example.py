import os
import subprocess
import sys

import numpy as np

import sparse8
from sparse8_client import Client
from tests.examples.running import EXAMPLES
from tests.text.models import text_state, texts


def test_search_prints_the_rerankers_best(server, tmp_path):
    prompts = {"query": "query: ", "passage": "the "}
    reranker, passages = sparse8.TextModel(text_state("rerank")), texts(20)
    with Client(server.url) as client:
        client.upload("embedder", sparse8.TextModel(text_state(prompts=prompts)))
        client.upload("reranker", reranker)
    (tmp_path / "passages.txt").write_text("\n".join(passages))
    command = [sys.executable, EXAMPLES / "search.py", "good plot", tmp_path / "passages.txt"]
    printed = subprocess.check_output(
        command, env=os.environ | {"SPARSE8_URL": server.url}, text=True
    )
    best = [passages[index] for index in np.argsort(-reranker.rerank("good plot", passages))[:3]]
    assert [line.split(maxsplit=1)[1] for line in printed.splitlines()] == best
