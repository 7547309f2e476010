"""The service over loopback: throughput beside two peers, and behaviour during a large upload."""
