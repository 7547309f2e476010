"""Whole networks beside ONNX Runtime and OpenVINO: `make bench-models`."""
