"""What calibration buys: DistilBERT's feed-forward layers, pruned with and without it.

The text is the prose of Python's language reference, which ships as `pydoc_data.topics`.
Errors are those of the finished int8 layers, on paragraphs that calibration never saw.
"""

import argparse
import time
from statistics import geometric_mean

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sparse8
from benchmarks.accuracy.texts import manual

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HELD_OUT_ROWS = 2048


def paragraphs():
    return manual(shortest=200)


@torch.no_grad()
def layer_inputs(model, layers, texts, rows):
    """What each layer is given for the first `rows` tokens of `texts`."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    seen = {layer: [] for layer in layers.values()}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs: seen[layer].append(inputs[0][0]))
        for layer in seen
    ]
    tokens = 0
    for text in texts:
        ids = tokenizer(text, truncation=True, return_tensors="pt").input_ids
        model(ids)
        tokens += ids.numel()
        if tokens >= rows:
            break
    else:
        raise SystemExit(f"the text has only {tokens} tokens, and {rows} are wanted")
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(seen[layer])[:rows].numpy() for name, layer in layers.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparsity", type=float, default=0.8)
    parser.add_argument("--rows", type=int, default=8192, help="calibration rows (tokens)")
    parser.add_argument("--only", default="", help="take the layers whose names hold this")
    options = parser.parse_args()

    model = AutoModelForSequenceClassification.from_pretrained(MODEL).base_model.eval()
    layers = {
        name: module
        for name, module in model.named_modules()
        if ".ffn.lin" in name and options.only in name
    }
    texts = paragraphs()
    cut = len(texts) * 4 // 5
    calibration = layer_inputs(model, layers, texts[:cut], options.rows)
    held_out = layer_inputs(model, layers, texts[cut:], HELD_OUT_ROWS)

    print(f"{options.sparsity:.0%} of 1x4 blocks removed, {options.rows} calibration rows")
    print(f"{'layer':30}{'shape':>10}{'magnitude':>11}{'calibrated':>12}{'ratio':>7}{'seconds':>9}")
    results = []
    for name, module in layers.items():
        weight, bias = module.weight.detach().numpy(), module.bias.detach().numpy()
        x = held_out[name]
        exact = x @ weight.T + bias
        by_magnitude = sparse8.compress(weight, bias, options.sparsity)
        start = time.perf_counter()
        calibrated = sparse8.compress(weight, bias, options.sparsity, calibration=calibration[name])
        seconds = time.perf_counter() - start
        before, after = (
            float(np.linalg.norm(layer(x) - exact) / np.linalg.norm(exact))
            for layer in (by_magnitude, calibrated)
        )
        results.append((before, after, after / before, seconds))
        print_row(name, "x".join(map(str, weight.shape)), *results[-1])
    print_row("geometric mean", "", *map(geometric_mean, zip(*results, strict=True)))


def print_row(name, shape, before, after, ratio, seconds):
    print(f"{name:30}{shape:>10}{before:11.3f}{after:12.3f}{ratio:7.2f}{seconds:9.1f}", flush=True)


if __name__ == "__main__":
    main()
