"""A job's processes: how they start, talk, stop and fail."""
