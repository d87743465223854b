"""This package measures real peak memory and time, on CPUs and GPUs."""
