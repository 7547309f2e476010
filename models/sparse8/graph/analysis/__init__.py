"""Facts about a typed graph, found without changing it."""
