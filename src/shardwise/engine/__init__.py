"""This package builds a rank's part of a model, and runs one training step on it."""
