"""Compares 1D, 2D, 2.5D and 3D tensor parallelism on one MLP."""
