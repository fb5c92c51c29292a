"""Batches, the training loop and checkpoints."""
