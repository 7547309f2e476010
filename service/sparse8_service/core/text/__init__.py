"""Inference on texts, for every transport and dialect."""
