"""The public call beside PyTorch and ONNX Runtime: `make bench`."""
