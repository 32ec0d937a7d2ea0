"""The `shard` stage, and the shards that it writes."""
