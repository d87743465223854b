"""Data, the training loop, logging and resuming."""
