"""What each operation does, on arrays and typed results. Transports are thin adapters over it."""
