"""Pretraining: batches, the loop, the engine, the optimizer, the schedule and checkpoints."""
