"""Pickles of format version 1 look for `SparseLinear` here."""

from sparse8.runtime import SparseLinear as SparseLinear
