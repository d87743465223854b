"""Reads, checks, writes and converts weights and training state."""
