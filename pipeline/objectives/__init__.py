"""What a model learns from its data. An objective is a source of batches, for a model that sums their loss."""
