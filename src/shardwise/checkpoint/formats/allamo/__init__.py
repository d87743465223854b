"""This package reads and writes allamo's checkpoints."""
