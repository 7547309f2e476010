"""Compress a sentence-transformer within an error, and search some texts with it.

python embedder.py lines.txt "a query"     # one text a line; it needs the torch extra
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import sparse8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", type=Path)
parser.add_argument("query")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
options = parser.parse_args()

# Between unit vectors, a relative error of 0.14 is a cosine of 0.99.
flags = ["--text", options.texts, "--max-error", "0.14", "-o", "embedder.safetensors"]
subprocess.run([sys.executable, "-m", "sparse8_cli", "compress", options.model, *flags], check=True)

# The file holds the pooling too, so only the tokenizer is needed from here on.
network, tokenizer = (
    sparse8.load("embedder.safetensors"),
    AutoTokenizer.from_pretrained(options.model),
)


def embed(text):
    tokens = tokenizer([text], truncation=True, return_tensors="np")
    return network({each.name: tokens[each.name] for each in network.inputs})["sentence_embedding"][
        0
    ]


texts = options.texts.read_text(encoding="utf-8-sig").splitlines()[:100]
scores = np.stack([embed(text) for text in texts]) @ embed(options.query)
print(f"nearest of the first {len(texts)}: {texts[scores.argmax()]}")
