"""Models by name and version: which are live, which are in memory, and the store."""
