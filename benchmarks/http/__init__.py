"""The service over loopback: speed beside its peers, and behaviour during a large upload."""
