"""Saving, finding, checking and reading checkpoints."""
