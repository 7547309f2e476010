"""Pickles from the first release look for `SparseLinear` here."""

from sparse8.runtime.layer import SparseLinear as SparseLinear
