"""Writes chains and networks as standard ONNX."""
