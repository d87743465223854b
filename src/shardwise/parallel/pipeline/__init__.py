"""This package runs pipeline parallelism. The schedules themselves are data, in `spec.schedule`."""
