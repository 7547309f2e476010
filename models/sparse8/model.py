"""Pickles of format version 1 look for `Model` here."""

from sparse8.runtime import Model as Model
