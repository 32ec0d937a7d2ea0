"""Documents in, token shards out. Nothing here imports torch."""
