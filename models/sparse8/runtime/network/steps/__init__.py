"""The kinds of step that a network runs."""
