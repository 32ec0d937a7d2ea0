"""The stages that take text to a trained model. The commands are the public surface, not these names."""
