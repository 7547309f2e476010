"""Quantize a sentence-transformer, and search some texts with it.

python embedder.py lines.txt "a query"     # one text a line; it needs the torch extra
"""

import argparse
import subprocess
import sys
from pathlib import Path

import sparse8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", type=Path)
parser.add_argument("query")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
options = parser.parse_args()

flags = ["--text", options.texts, "-o", "embedder.safetensors"]
subprocess.run([sys.executable, "-m", "sparse8_cli", "compress", options.model, *flags], check=True)

# The file holds the tokenizer and the pooling, so PyTorch is not needed from here on.
model = sparse8.load("embedder.safetensors")
texts = options.texts.read_text(encoding="utf-8-sig").splitlines()[:100]
scores = model.embed(texts) @ model.embed([options.query])[0]
print(f"nearest of the first {len(texts)}: {texts[scores.argmax()]}")
