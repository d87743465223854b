"""Real peak memory and honest timing, on CPUs and GPUs."""
