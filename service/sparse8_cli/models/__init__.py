"""What commands do with a model: find it, inspect it, profile it and call it."""
