"""What the server counts, and the forms in which it tells: Prometheus's and Triton's."""
