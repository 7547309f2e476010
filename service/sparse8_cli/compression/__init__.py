"""What `compress` and `compare` share: reading sources and samples, progress and reports."""
