"""A model whose linear layers are still float, to run forward and backward."""
