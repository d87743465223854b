"""These linear layers implement 2D, 2.5D and 3D tensor parallelism."""
