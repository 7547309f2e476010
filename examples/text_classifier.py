"""Compress a classifier inside PyTorch, use it in a pipeline, and export it for the server.

python text_classifier.py reviews.txt     # one text a line; it needs the torch extra
"""

import argparse
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import sparse8.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", type=Path)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
parser.add_argument("--min-agreement", type=float, default=0.97)
parser.add_argument("--recover", type=float, default=0, help="minutes")
options = parser.parse_args()

lines = options.texts.read_text(encoding="utf-8-sig").splitlines()
texts = list(dict.fromkeys(filter(str.strip, lines)))
count = min(len(texts) // 10, 200)
unseen, texts = texts[:count], texts[count:]

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(options.model)
cut = {"truncation": True, "max_length": min(128, model.config.max_position_embeddings)}
samples = [
    tokenizer(texts[start : start + 8], padding=True, return_tensors="pt", **cut)
    for start in range(0, len(texts), 8)
]

fast = sparse8.torch.compress(
    model, samples, recover=options.recover, min_agreement=options.min_agreement
)
sparse8.torch.export(fast, samples[0], "classifier.safetensors")

ours, theirs = (
    pipeline("text-classification", each, tokenizer=tokenizer, device="cpu")(unseen, **cut)
    for each in (fast, model)
)
same = sum(a["label"] == b["label"] for a, b in zip(ours, theirs, strict=True))
print(f"wrote classifier.safetensors; it gives the same label to {same} of {count} unseen texts")
