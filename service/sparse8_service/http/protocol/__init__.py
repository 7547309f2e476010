"""The Open Inference Protocol's inference messages, to and from NumPy arrays."""
