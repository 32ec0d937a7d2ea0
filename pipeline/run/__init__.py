"""A whole run: which stages it still needs, and its plan."""
