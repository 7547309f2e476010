"""Data files: a model's inputs as arrays, tables or texts, and its outputs."""

from sparse8_cli.data.arrays import read_array, read_inputs
from sparse8_cli.data.outputs import check_output, write_outputs
from sparse8_cli.data.texts import read_texts

__all__ = ["check_output", "read_array", "read_inputs", "read_texts", "write_outputs"]
