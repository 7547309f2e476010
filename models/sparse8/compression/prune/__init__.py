"""Which weights to remove, and the refit of those that remain."""
