"""The gRPC transport: a thin adapter over the core."""
