"""What compression costs in accuracy, and what it buys in speed."""
