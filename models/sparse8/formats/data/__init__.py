"""A model's inputs and outputs in files: `.npy`, `.npz` and CSV."""

from sparse8.formats.data.reader import read_data, read_inputs
from sparse8.formats.data.table import CsvOptions
from sparse8.formats.data.texts import read_texts
from sparse8.formats.data.writer import write_data

__all__ = ["CsvOptions", "read_data", "read_inputs", "read_texts", "write_data"]
