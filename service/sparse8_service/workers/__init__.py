"""`--workers N`: several server processes on the same ports and store, and one that minds them."""
