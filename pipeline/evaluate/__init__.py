"""Held-out loss, tasks and generation."""
