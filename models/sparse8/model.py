"""Pickles from the first release look for `Model` here."""

from sparse8.runtime.model import Model as Model
