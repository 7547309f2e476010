"""How close to the float model a result is, and how fast."""
