"""Finds the quickest model that keeps a target."""
