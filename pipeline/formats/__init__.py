"""Models on disk: our checkpoints, and Hugging Face folders."""
