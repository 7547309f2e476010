"""Train a digit classifier, compress it, and serve it as one chain. Start `sparse8 serve` first."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import sparse8
from sparse8_client import Client

URL = os.environ.get("SPARSE8_URL", "http://127.0.0.1:8000")


def compress(mlp, samples, sparsity, folder):
    """Save the float weights, and run `sparse8 compress` on them."""
    tensors, flags = {}, ["--activation", "relu", "--task", "classify"]
    if sparsity:
        flags += ["--sparsity", str(sparsity)]
    for index, (weight, bias) in enumerate(zip(mlp.coefs_, mlp.intercepts_, strict=True), 1):
        # scikit-learn stores weights [in, out]; compress tells that from the biases.
        tensors |= {f"fc{index}.weight": weight, f"fc{index}.bias": bias}
        flags += ["--layer", f"fc{index}"]
    save_file(tensors, folder / "mlp.safetensors")
    if samples is not None:
        np.save(folder / "samples.npy", samples)
        flags += ["--calibration", "samples.npy"]
    command = [sys.executable, "-m", "sparse8_cli", "compress", "mlp.safetensors", *flags]
    subprocess.run([*command, "-o", "digits.safetensors"], cwd=folder, check=True)
    return folder / "digits.safetensors"


def float_logits(mlp, x):
    """The float model in bare NumPy, which is quicker than scikit-learn's `predict`."""
    for weight, bias in zip(mlp.coefs_[:-1], mlp.intercepts_[:-1], strict=True):
        x = np.maximum(x @ weight + bias, 0)
    return x @ mlp.coefs_[-1] + mlp.intercepts_[-1]


def microseconds(logits, x):
    return 1e6 * statistics.median(timeit.repeat(lambda: logits(x), number=1, repeat=100))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparsity", type=float, default=0.8, help="0 only quantizes")
    parser.add_argument("--seed", type=int, default=0, help="of the split and the training")
    parser.add_argument("--no-calibration", action="store_true", help="prune by magnitude")
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(
        images.astype(np.float32) / 16, labels, test_size=0.3, random_state=options.seed
    )
    mlp = MLPClassifier((256, 128), random_state=options.seed).fit(train, train_labels)

    with (
        tempfile.TemporaryDirectory() as folder,
        Client(URL, os.getenv("SPARSE8_API_KEY")) as client,
    ):
        samples = None if options.no_calibration else train
        file = compress(mlp, samples, options.sparsity, Path(folder))
        client.upload("digits", file)
        models = {
            "float32, NumPy": lambda x: float_logits(mlp, x),
            "sparse8, library": sparse8.load(file),
            "sparse8, HTTP": lambda x: client.infer("digits", x),
        }
        print(f"\n{'':18}{'accuracy':>9}{'1 image':>12}{f'{len(test)} images':>12}")
        for name, logits in models.items():
            accuracy = np.mean(logits(test).argmax(axis=1) == test_labels)
            one, every = microseconds(logits, test[:1]), microseconds(logits, test)
            print(f"{name:18}{accuracy:9.2%}{one:9.0f} us{every:9.0f} us")


if __name__ == "__main__":
    main()
