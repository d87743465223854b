"""Implements training: data, the loop, logging and resuming."""
