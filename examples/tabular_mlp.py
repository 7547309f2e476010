"""Compress a scikit-learn classifier, with no PyTorch. It needs scikit-learn and skl2onnx."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sparse8

x, labels = load_breast_cancer(return_X_y=True)
x, test, labels, truth = train_test_split(x.astype(np.float32), labels, random_state=0)
model = make_pipeline(StandardScaler(), MLPClassifier((256, 128), random_state=0)).fit(x, labels)

with tempfile.TemporaryDirectory() as folder:
    exported = to_onnx(model, x[:1], options={"zipmap": False})
    Path(folder, "model.onnx").write_bytes(exported.SerializeToString())
    np.savez(Path(folder, "samples.npz"), X=x)  # one array for each input, by its name

    line = "compress model.onnx --sparsity 0.8 --calibration samples.npz -o small.safetensors"
    subprocess.run([sys.executable, "-m", "sparse8_cli", *line.split()], cwd=folder, check=True)
    small = sparse8.load(Path(folder, "small.safetensors"))

accuracy = np.mean(small({"X": test})["label"] == truth)
print(f"test accuracy: {model.score(test, truth):.1%} in float, {accuracy:.1%} compressed")
