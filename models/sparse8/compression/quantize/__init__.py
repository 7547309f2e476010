"""From float layers to int8 ones."""
