"""Flags that several commands share. Nothing here imports NumPy, so `--help` stays quick."""
