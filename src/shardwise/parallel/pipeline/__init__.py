"""Pipeline parallelism. The schedules themselves are data, in `spec.schedule`."""
