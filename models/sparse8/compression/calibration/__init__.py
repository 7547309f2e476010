"""The samples, and what they show of each layer."""
