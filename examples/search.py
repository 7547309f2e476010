"""Search passages: an embedder finds candidates, and a reranker puts them in order.

python search.py "how do bees find food?" [passages.txt]     # one passage a line

docs/guides/search.md starts the server that this needs.
"""

import argparse
import os
from pathlib import Path

import numpy as np

from sparse8_client import Client

PASSAGES = [
    "A honey bee that has found flowers dances in the hive to show the others the way.",
    "Honey keeps for years, because it holds too little water for yeast to grow.",
    "Lisbon lies on the north bank of the Tagus, near where it meets the Atlantic.",
    "Bats hunt moths at night by listening for the echoes of their own calls.",
    "Bread rises as yeast turns the dough's sugar into carbon dioxide.",
    "The tides follow the Moon, whose pull is strongest on the side of the Earth that faces it.",
]
CANDIDATES, RESULTS = 50, 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query")
parser.add_argument("passages", type=Path, nargs="?")
options = parser.parse_args()
lines = options.passages.read_text("utf-8-sig").splitlines() if options.passages else PASSAGES
passages = [line for line in lines if line.strip()]

with Client(os.environ.get("SPARSE8_URL", "http://127.0.0.1:8000")) as client:
    # A real application embeds its passages once, and keeps the vectors in an index.
    vectors = client.embed("embedder", passages, prompt_name="passage", normalize=True)
    (query,) = client.embed("embedder", [options.query], prompt_name="query", normalize=True)
    candidates = [passages[index] for index in np.argsort(-(vectors @ query))[:CANDIDATES]]
    scores = client.rerank("reranker", options.query, candidates)

for index in np.argsort(-scores)[:RESULTS]:
    print(f"{scores[index]:7.2f}  {candidates[index]}")
