"""Checkpoints of trained weights, for pruning: their tensors, and the modules that hold them."""
