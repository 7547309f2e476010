"""Whole models beside ONNX Runtime, OpenVINO and CTranslate2: `make bench-models`."""
