"""Float operators that run between a network's layers. Their last bits depend on the CPU path."""
