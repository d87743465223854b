"""Tensor parallelism in 1D, 2D, 2.5D and 3D, compared on one MLP."""
